"""The dashboard from a wheel outside the checkout: alone, in Flask, in Django, and without its extra."""

import os
import re
import subprocess
import sys
import textwrap
import urllib.error
import urllib.parse
import urllib.request

import psutil
import pytest

from tests.support.http import Client, url_printed_by
from tests.support.processes import Process, free_port
from tests.support.project import ROOT

APP = """
import celery_dblock
from celery import Celery
assert celery_dblock.__file__.startswith({site!r})
app = Celery("shop", broker="memory://")
app.conf.dblock_backend = "sqlite:///locks.sqlite"
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    done = {"check": True, "timeout": 200, "capture_output": True}
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, **done)
    install = ["install", "--no-deps", "--no-index", "--no-compile", "--target", folder / "site", *folder.glob("*.whl")]
    subprocess.run([sys.executable, "-m", "pip", *install], **done)
    return folder / "site"


@pytest.fixture
def start(site, tmp_path, cleanup):
    (tmp_path / "shop.py").write_text(APP.format(site=str(site)))

    def run(*arguments, **files):
        for name, source in files.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        env, log = os.environ | {"PYTHONPATH": f"{site}{os.pathsep}{tmp_path}"}, tmp_path / os.urandom(4).hex()
        cleanup.callback((process := Process([sys.executable, *arguments], log, cwd=tmp_path, env=env)).kill)
        return process

    return run


def pause(client, url):
    """Also checks that the page's own files are served."""
    status, page = client.ask(f"{url}lock/pause?key=a")
    assert status == 200, page
    for path in re.findall(r'"([^"]+/static/[^"]+)"', page):
        assert client.ask(urllib.parse.urljoin(url, path))[0] == 200
    action, token = re.search(r'action="([^"]+)"[\s\S]*?name="csrf_token" value="(\w+)"', page).groups()
    assert client.ask(urllib.parse.urljoin(url, action), {"duration": "1m"})[0] == 403
    return client.ask(urllib.parse.urljoin(url, action), {"csrf_token": token})[1]


def test_alone_it_listens_on_loopback_and_needs_its_secret_and_its_own_host(start):
    port = free_port()
    command = ["-m", "celery", "-A", "shop", "dblock", "web", "--port"]
    server, reading = start(*command, port), start(*command, 0, "--read-only")
    url, readers_url = url_printed_by(server), url_printed_by(reading)
    listening = [each.laddr for each in psutil.Process(server.pid).net_connections() if each.status == "LISTEN"]
    assert set(listening) == {("127.0.0.1", port)}
    assert "Paused a." in pause(Client(), url)
    root, secret = url[:-1].rsplit("/", 1)
    for other in ["/", "/locks", "/static/dashboard.css", f"/{secret[:-1]}/", f"/{readers_url.split('/')[3]}/", "/%ff"]:
        assert Client().ask(root + other)[0] == 403
    hosts = [f"localhost:{port}", f"example.invalid:{port}", "localhost.example.invalid", "127.0.0.1.example.invalid"]
    assert [Client(Host=host).ask(url)[0] for host in hosts] == [200, 403, 403, 403]
    assert [Client().ask(readers_url + path)[0] for path in ("lock?key=a", "lock/pause?key=a")] == [200, 403]
    second = start(*command, port)
    assert second.popen.wait(60) == 1
    assert re.fullmatch(f"Error: Cannot listen on port {port}: .* --port\n", second.log)


def test_without_its_extra_the_command_says_what_to_install(start):
    without_flask = "import sys; sys.modules['flask'] = sys.modules['werkzeug'] = None"
    process = start("-m", "celery", "-A", "shop", "dblock", "web", sitecustomize=without_flask)
    assert process.popen.wait(60) == 1
    assert process.log == 'Error: The dashboard needs flask: pip install "celery-dblock[web]"\n'


def test_the_documented_way_to_mount_it_in_flask_works(start):
    [mounting] = re.findall(r"```python\n(from werkzeug.*?)```", (ROOT / "docs/dashboard.md").read_text(), re.DOTALL)
    surroundings = """
        from flask import Flask, request, session
        from shop import app
        site = Flask("site")
        site.secret_key = "test"
        site.route("/as/<role>")(lambda role: session.update(role=role) or "")
    """
    port = free_port()
    source = f"{textwrap.dedent(surroundings)}\n{mounting}\nsite.run(port={port})"
    start("serve.py", serve=source).wait_for_log("Running on")
    client, root = Client(), f"http://127.0.0.1:{port}"
    assert client.ask(f"{root}/dblock/")[0] == 403
    client.ask(f"{root}/as/support")
    assert [client.ask(f"{root}/dblock{path}")[0] for path in ("", "/lock/pause?key=a")] == [200, 403]
    client.ask(f"{root}/as/operator")
    assert "Paused a." in pause(client, f"{root}/dblock/")


@pytest.mark.oldest
def test_under_django_staff_read_and_superusers_write(start):
    settings = """
        SECRET_KEY, ALLOWED_HOSTS, ROOT_URLCONF = "test", ["127.0.0.1", "testserver"], "urls"
        DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "site.sqlite"}}
        INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", "django.contrib.sessions"]
        LOGGING = {"version": 1}
        MIDDLEWARE = [
            "django.contrib.sessions.middleware.SessionMiddleware",
            "django.middleware.common.CommonMiddleware",
            "django.middleware.csrf.CsrfViewMiddleware",
            "django.contrib.auth.middleware.AuthenticationMiddleware",
        ]
    """
    urls = """
        from django.contrib.auth import login, models
        from django.http import HttpResponse
        from django.urls import include, path

        def sign_in(request, name):
            flags = {"is_staff": name != "customer", "is_superuser": name == "root"}
            login(request, models.User.objects.get_or_create(username=name, **flags)[0])
            return HttpResponse()

        urlpatterns = [path("as/<name>", sign_in), path("ops/dblock/", include("celery_dblock.web.django"))]
    """
    serve = """
        import asyncio, logging, os, re, sys
        os.environ["DJANGO_SETTINGS_MODULE"] = "settings"
        import django, shop
        from django.core.management import call_command
        from django.test import AsyncClient
        django.setup()
        call_command("migrate", verbosity=0)

        async def under_asgi():
            client, address = AsyncClient(enforce_csrf_checks=True), "/ops/dblock/lock/pause?key=b"
            await client.get("/as/root")
            token = re.search(r'"csrf_token" value="(\\w+)"', (await client.get(address)).content.decode())[1]
            sent = await client.post(address, f"csrf_token={token}", "application/x-www-form-urlencoded")
            print("ASGI went to", sent["Location"], flush=True)

        logger = logging.getLogger("shop.views")
        asyncio.run(under_asgi())
        assert not logger.disabled
        call_command("runserver", sys.argv[1], "--noreload")
    """
    port = free_port()
    process = start("-u", "serve.py", f"127.0.0.1:{port}", serve=serve, settings=settings, urls=urls)
    process.wait_for_log("Quit the server")
    assert "ASGI went to /ops/dblock/lock?key=b\n" in process.log
    client, url = Client(), f"http://127.0.0.1:{port}/ops/dblock/"
    answers = {}
    for name in (None, "customer", "staff", "root"):
        if name:
            client.ask(f"http://127.0.0.1:{port}/as/{name}")
        answers[name] = [client.ask(url + path)[0] for path in ("", "static/dashboard.js", "lock/purge?key=a")]
    assert answers == {None: [403] * 3, "customer": [403] * 3, "staff": [200, 200, 403], "root": [200] * 3}
    assert "from the dashboard, by root" in pause(client, url)
