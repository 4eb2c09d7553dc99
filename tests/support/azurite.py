"""Azurite, Microsoft's emulator of Azure Blob Storage, and a hierarchical namespace over it."""

import base64
import email.utils
import hmac
import http.client
import os
import re
from contextlib import closing
from urllib.parse import parse_qs, unquote, urlsplit

from bucket_server import BucketServer
from programs import program

ACCOUNT, SECRET = "tester", b"tester-secret-value"


class Azurite(BucketServer):
    root = "az://bucket"

    def settings(self, endpoint):
        key = base64.b64encode(SECRET).decode()
        return {"endpoint": f"{endpoint}/{ACCOUNT}", "account_name": ACCOUNT, "account_key": key}

    def start(self):
        command = [program("azurite-blob"), "--blobHost", "127.0.0.1", "--blobPort", str(self.port)]
        command += ["--disableTelemetry", "--inMemoryPersistence", "--silent"]
        account = f"{ACCOUNT}:{base64.b64encode(SECRET).decode()}"
        variables = {"PATH": os.environ["PATH"], "AZURITE_ACCOUNTS": account}
        self.launch([*command, "--skipApiVersionCheck"], variables, self._make_container)

    def _make_container(self):
        headers = {"x-ms-date": email.utils.formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
        lines = ["PUT", *[""] * 11, *(f"{name}:{value}" for name, value in headers.items())]
        signed = "\n".join([*lines, f"/{ACCOUNT}/{ACCOUNT}/bucket", "restype:container"])
        signature = base64.b64encode(hmac.digest(SECRET, signed.encode(), "sha256")).decode()
        headers["authorization"] = f"SharedKey {ACCOUNT}:{signature}"
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as link:
            link.request("PUT", f"/{ACCOUNT}/bucket?restype=container", headers=headers)
            assert link.getresponse().status == 201

    def keep_folders(self, *, deletable):
        """Through the proxy, a folder now outlives its objects. Gives the set of the folders."""
        folders, start = set(), f"/{ACCOUNT}/bucket/"

        def note(method, path, body, headers):
            key = unquote(urlsplit(path).path.removeprefix(start))
            if method == "PUT":
                folders.update(key[: x.start()] for x in re.finditer("/", key))
            batch = re.findall(r"DELETE \S*?/bucket/(\S+)", body.decode("latin-1"))
            for gone in [key] if method == "DELETE" else map(unquote, batch):
                is_empty = not any(x.startswith(gone + "/") for x in list(folders))
                if deletable and gone in folders and is_empty and not self.keys(gone):
                    folders.discard(gone)

        def listed(path, data):
            query = parse_qs(urlsplit(path).query)
            if "delimiter" not in query:
                return data
            above = query.get("prefix", [""])[0].rstrip("/")
            own = [x for x in list(folders) if x.rpartition("/")[0] == above]
            more = "".join(f"<BlobPrefix><Name>{x}/</Name></BlobPrefix>" for x in own)
            data = data.replace(b"<Blobs/>", b"<Blobs></Blobs>")
            data = re.sub(rb"<BlobPrefix>.*?</BlobPrefix>", b"", data)
            return data.replace(b"<Blobs>", f"<Blobs>{more}".encode())

        self.answer, self.rewrite = note, listed
        return folders
