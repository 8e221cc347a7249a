"""`erne status`."""

import httpx
from rich.console import Console
from rich.table import Table

from erne_workers.errors import ErneError

_COLUMNS = {
    "verifiers": ("id", "node", "pids", "running", "waiting", "pages_in_use", "pages_total", "depth"),
    "drafters": ("id", "node", "pid", "sequences"),
}


def run(url: str, api_key: str | None) -> None:
    try:
        response = httpx.get(
            f"{url.rstrip('/')}/status", headers={"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise ErneError(f"no server answers at {url}: {error}") from None
    if response.is_error:
        hint = ": give its key with --api-key" if response.status_code == 401 else ""
        raise ErneError(f"{url} answered {response.status_code} {response.reason_phrase}{hint}")
    status, console = response.json(), Console(highlight=False)
    console.print(f"{status['model']}: {status['queued']} queued")
    for role, columns in _COLUMNS.items():
        table = Table(
            *(column.replace("_", " ") for column in columns), title=role.capitalize(), title_justify="left"
        )
        for row in status[role]:
            table.add_row(*(str(row[column]).strip("[]") for column in columns))
        console.print(table)
