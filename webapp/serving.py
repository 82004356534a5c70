"""Implements `torchember serve`: runs the dashboard on waitress and prints its URLs."""

import contextlib
import getpass
import logging
import os
import shlex
import socket
import subprocess
import sys
import threading
from urllib.parse import urlencode

import click
import waitress
from flask import Flask

from torchember.errors import InvalidArgumentError
from torchember.store.files.directory import Directory, open_directory
from torchember.webapp import create_app, peers
from torchember.webapp.access import MAX_URL_BYTES
from torchember.webapp.addresses import format_url_host, is_loopback, parse_host_name, parse_public_url
from torchember.webapp.app_state import preload_run_list
from torchember.webapp.downloads import MAX_PENDING_REPORTS
from torchember.webapp.listening import get_machine_name, is_wildcard_address, open_listener
from torchember.webapp.memory import limit_malloc_arenas
from torchember.webapp.tokens import generate_token, get_token_path, load_or_create_token

MAX_HEADER_BYTES = 4 * MAX_URL_BYTES  # the URL, its copy in Referer, and the cookies of other servers on the host
MAX_BODY_BYTES = 4096  # bodies are rejected, but a small one is read so that the error response can give the reason
MAX_CONNECTIONS = 500  # a browser keeps up to 6 open, and select() on Windows is limited to 512
IDLE_TIMEOUT_S = 60
THREAD_COUNT = 8 + MAX_PENDING_REPORTS  # a queued report occupies a thread

_TOKEN_SCOPE_NOTE = "The token in the link opens every run in this directory to anyone who has it."


def serve_dashboard(
    logdir: str | os.PathLike[str] | None,
    *,
    host: str = "127.0.0.1",
    port: int | None = None,
    token: str | None = None,
    public_url: str | None = None,
    browser: bool = True,
) -> None:
    """Serve the dashboard until Ctrl-C.

    Args:
        logdir: The log directory. Defaults to the one that the recorder uses.
        host: The name or address to listen on.
        port: The port. Defaults to the first free one from 8080 up.
        token: The access token. Defaults to a random token that is stored for `logdir`, which the server's own user
            does not need on Linux unless other machines can reach the server through `host` or `public_url`.
        public_url: The URL at which other users open the dashboard, such as that of a proxy.
        browser: Whether to open the dashboard in a browser.

    Raises:
        InvalidArgumentError: If `logdir` is a file, the address cannot be bound, or `token` or `public_url` is invalid.
    """
    limit_malloc_arenas()
    directory = open_directory(logdir)
    if os.path.isfile(directory.location):
        raise InvalidArgumentError(f"--logdir must be a directory of runs, but {directory.location} is a file.")
    shared_url = None if public_url is None else parse_public_url(public_url)
    host = host.strip("[]")
    with open_listener(host, port) as listener:
        address, port = listener.getsockname()[:2]
        is_wildcard = is_wildcard_address(address)
        local_url = _format_url("127.0.0.1" if is_wildcard else host, port)
        if shared_url is None and not is_loopback(address):
            shared_url = parse_public_url(_format_url(get_machine_name(), port) if is_wildcard else local_url)
        public_url = shared_url.geturl() if shared_url else None

        is_exposed = shared_url and not (is_loopback(address) and is_loopback(parse_host_name(shared_url.netloc)))
        # Finding the listener shows that this system lists its sockets' owners.
        allow_owner = token is None and not is_exposed and peers.is_own_socket(address, port, 0)
        notes = [_TOKEN_SCOPE_NOTE]
        if token is None:
            token, lifetime_note = _get_default_token(directory)
            notes.append(lifetime_note)
        # `hosts` makes the printed link work if `host` is this machine's name and resolves to a loopback address.
        app = create_app(
            logdir, token=token, public_url=public_url, hosts=[format_url_host(host)], allow_owner=allow_owner
        )
        preload_run_list(app)

        token_query = f"?{urlencode({'token': token})}"
        query = "" if allow_owner else token_query
        links = {"Open": (public_url or local_url) + query}
        if public_url not in (None, local_url):
            links["On this machine"] = local_url + query
        if tunnel_command := _build_ssh_tunnel_command("127.0.0.1" if is_wildcard else address, port):
            links["Over SSH, run"] = tunnel_command
            links["and then open"] = _format_url("localhost", port) + query
        if allow_owner:
            links["As another user"] = links["Open"] + token_query
        _print_startup_message(directory, links, notes)
        if browser:
            _open_browser(local_url + query)
        _run_server(app, listener)


def _format_url(host: str, port: int) -> str:
    return f"http://{format_url_host(host)}:{port}/"


def _get_default_token(directory: Directory) -> tuple[str, str]:
    """Return the stored token, or a temporary one if it cannot be stored, and a note on its lifetime."""
    try:
        return load_or_create_token(directory), f"To revoke it, delete {get_token_path(directory)} and restart."
    except OSError as error:
        return generate_token(), f"It could not be saved ({error}). For links that survive a restart, set --token."


def _build_ssh_tunnel_command(address: str, port: int) -> str | None:
    """Return the command that forwards `port` to the user's computer, or None outside an SSH session."""
    connection = os.environ.get("SSH_CONNECTION", "").split()  # client address and port, server address and port
    if not connection:
        return None
    port_option = [] if connection[-1] == "22" else ["-p", connection[-1]]
    forwarding = f"{port}:{format_url_host(address)}:{port}"
    return shlex.join(["ssh", "-L", forwarding, "-N", *port_option, f"{getpass.getuser()}@{get_machine_name()}"])


def _print_startup_message(directory: Directory, links: dict[str, str], notes: list[str]) -> None:
    label_width = max(map(len, links)) + 1
    exists = directory.is_remote or os.path.exists(directory.location)
    lines = [
        f"Serving the runs in {click.format_filename(directory.location)}{'' if exists else ' (does not exist yet)'}",
        "",
        *(f"  {label + ':':<{label_width}}  {click.style(link, bold=True)}" for label, link in links.items()),
        "",
        *notes,
        "Press Ctrl-C to stop.",
    ]
    click.echo("\n".join(lines))


def _open_browser(url: str) -> None:
    # In an SSH session the browser would open on the remote machine, unless $BROWSER forwards URLs, as VS Code's does.
    if "SSH_CONNECTION" in os.environ and "BROWSER" not in os.environ:
        return
    # Without TERM, `webbrowser` skips text browsers. The new session keeps the browser from taking over the terminal.
    process = subprocess.Popen(
        [sys.executable, "-I", "-m", "webbrowser", "-t", url],
        env={name: value for name, value in os.environ.items() if name != "TERM"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    threading.Thread(target=process.wait, daemon=True).start()


def _run_server(app: Flask, listener: socket.socket) -> None:
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # it logs a warning for every queued request
    server = waitress.create_server(
        app,
        sockets=[listener],
        ident="torchember",
        threads=THREAD_COUNT,
        connection_limit=MAX_CONNECTIONS,
        channel_timeout=IDLE_TIMEOUT_S,
        max_request_header_size=MAX_HEADER_BYTES,
        max_request_body_size=MAX_BODY_BYTES,
        clear_untrusted_proxy_headers=False,  # the app reads these headers, but never grants access because of them
    )
    with contextlib.closing(server):
        server.run()  # returns on Ctrl-C
