"""Check the pagecast that is installed for this interpreter: its modules, its data files and one forecast."""

import csv
import importlib
import pkgutil
import subprocess
import sys
from datetime import date, datetime, timedelta
from pathlib import Path

import pagecast

# These need an extra, or run the command line on import.
SKIPPED_MODULE_WORDS = ("faust", "plot", "protobuf", "registry", "__main__")


def get_views(day):
    """Return the views of a weekly pattern on `day`."""
    return 200 if day.weekday() >= 5 else 1000


def main():
    """Raise `AssertionError` or `ImportError` if the installation is incomplete."""
    package_directory = Path(pagecast.__file__).parent
    assert package_directory.is_relative_to(sys.prefix), f"pagecast was imported from {package_directory}."
    assert any(package_directory.rglob("uPlot.iife.min.js")), "The web page's static files are missing."
    for module in pkgutil.walk_packages(pagecast.__path__, "pagecast."):
        if not any(word in module.name for word in SKIPPED_MODULE_WORDS):
            importlib.import_module(module.name)

    days = [date(2026, 1, 1) + timedelta(index) for index in range(120)]
    Path("views.csv").write_text("page,date,views\n" + "".join(f"/,{day},{get_views(day)}\n" for day in days))
    command = Path(sys.executable).with_name("pagecast")
    subprocess.run([command, "forecast", "views.csv", "--horizon", "7", "--output", "forecast.csv"], check=True)
    rows = [row for row in csv.DictReader(Path("forecast.csv").read_text().splitlines()) if row["page"] == "/"]
    assert len(rows) == 7, rows
    for row in rows:
        assert 0.8 < float(row["median"]) / get_views(datetime.fromisoformat(row["time"])) < 1.25, row


if __name__ == "__main__":
    main()
