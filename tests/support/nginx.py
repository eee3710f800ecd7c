"""A real nginx on loopback, with the `location` block that the manual gives."""

import os
import re
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.board import wait_for

MANUAL = Path(__file__).parents[2] / "docs" / "hosting.md"


def find_nginx():
    """STEELYARD_NGINX makes absence a failure, and may name the program."""
    named = os.environ.get("STEELYARD_NGINX")
    names = [named] if named and named != "1" else ["nginx", "/usr/sbin/nginx"]
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None:
        if named:
            pytest.fail(f"STEELYARD_NGINX is {named}, and nginx is not there")
        pytest.skip("needs nginx, or its path in STEELYARD_NGINX")
    return program


@contextmanager
def proxied(program, folder, upstream):
    """Give the proxy's plain address, and its address with TLS under `folder`/cert.pem."""
    certify = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(f"{certify} {files}".split(), cwd=folder, check=True, capture_output=True)
    location = re.search(r"```nginx\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    assert "http://127.0.0.1:8000/" in location
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        plain, tls = a.getsockname()[1], b.getsockname()[1]
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (folder / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
        http {{
            access_log off; {" ".join(f"{kind}_temp_path {kind};" for kind in kinds)}
            server {{
                listen 127.0.0.1:{plain}; listen 127.0.0.1:{tls} ssl;
                ssl_certificate cert.pem; ssl_certificate_key key.pem;
                location / {{ return 404; }}
                {location.replace("http://127.0.0.1:8000", upstream)}
            }}
        }}""")
    with subprocess.Popen([program, "-p", folder, "-c", "nginx.conf"]) as nginx:
        try:
            wait_for(lambda: nginx.poll() is not None or (folder / "nginx.pid").exists())
            assert nginx.poll() is None, "nginx did not start"
            yield f"http://127.0.0.1:{plain}", f"https://127.0.0.1:{tls}"
        finally:
            nginx.terminate()
