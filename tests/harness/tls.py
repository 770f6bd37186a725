"""Certificates for a test's workers."""

import subprocess

__all__ = ["credentials"]


def credentials(folder):
    """The settings for a certificate from a new authority."""
    folder.mkdir()
    new = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"]
    signed = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    for name, options in (("ca", []), ("worker", signed)):
        files = ["-subj", f"/CN={name}", "-out", f"{name}.pem", "-keyout", f"{name}.key"]
        subprocess.run([*new, *files, *options], cwd=folder, check=True, capture_output=True)
    return {"tls_cert": folder / "worker.pem", "tls_key": folder / "worker.key", "tls_ca": folder / "ca.pem"}
