"""Model state as paths and leaves: selecting, pairing, mapping and renaming them."""
