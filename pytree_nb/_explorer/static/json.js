// @ts-check
// Replies that travel as JSON alone, with each `buffer` in base 64.

/** @param {string} text */
export function bytesOf(text) {
  const characters = atob(text);
  const bytes = new Uint8Array(characters.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = characters.charCodeAt(i);
  return bytes;
}

/**
 * @template {object} Reply
 * @param {Reply} reply
 * @returns {Reply}
 */
export function withBuffer(reply) {
  if (!("buffer" in reply) || typeof reply.buffer !== "string") return reply;
  return { ...reply, buffer: new DataView(bytesOf(reply.buffer).buffer) };
}
