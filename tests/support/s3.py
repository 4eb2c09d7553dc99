"""A real MinIO server on loopback."""

import os

from bucket_server import BucketServer
from programs import program

KEY, SECRET = "tester-key-id", "tester-secret-value"


class Server(BucketServer):
    root = "s3://bucket"

    def settings(self, endpoint):
        keys = {"access_key_id": KEY, "secret_access_key": SECRET}
        return {"endpoint": endpoint, "region": "us-east-1", **keys}

    def start(self):
        (self.folder / "data" / "bucket").mkdir(parents=True, exist_ok=True)
        settings = {
            "HOME": str(self.folder),
            "PATH": os.environ["PATH"],
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CI_CD": "1",
            "MINIO_DRIVE_SYNC": "off",
        }
        address, data = f"127.0.0.1:{self.port}", str(self.folder / "data")
        command = [program("minio"), "server", "--quiet", "--address", address, data]
        self.launch(command, settings, lambda: self.plain().list_with_delimiter())
