"""Makes a certificate for a test's own server."""

import subprocess


def self_signed(folder, *names):
    """Return the paths of a certificate and its key. Each name is like `DNS:example.com` or `IP:10.0.0.1`."""
    certificate, key = folder / "tls.crt", folder / "tls.key"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2", "-subj", "/CN=test"]
    command += ["-addext", f"subjectAltName={','.join(names)}", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key
