"""The socket of a command that serves."""

import argparse
import ipaddress
import logging
import socket

from paddle_rl.errors import UserError

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser, port: int) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=port, help="0 takes any free port (default: %(default)s)")
    parser.add_argument("--token-env", metavar="NAME", help="demand the bearer token in this environment variable")


def require_positive(args: argparse.Namespace, *options: str) -> None:
    for option in options:
        if getattr(args, option) is not None and not 0 < getattr(args, option) < float("inf"):
            raise UserError(f"--{option.replace('_', '-')} must be above 0.")


def listen(args: argparse.Namespace) -> tuple[socket.socket, str]:
    """The socket and its URL. Requests wait there until the server is ready."""
    host, port = args.host, args.port
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on {host}:{port}: {error}. Choose another --port or --host.") from None
    # Connections inherit this. Without it each reply's body waits 40 ms for the acknowledgement of its head.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if args.token_env is None and not _is_loopback(host):
        logger.warning("Anyone who can reach %s can use this server. --token-env restricts it.", host)
    port = listener.getsockname()[1]
    return listener, f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
