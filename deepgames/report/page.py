"""The report of whatever some folders hold."""

from pathlib import Path

from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.store.folder import create_folder, require_writable
from deepgames.lab.store.results import RACE
from deepgames.report.comparison import comparison_page
from deepgames.report.figures import save_figures
from deepgames.report.race import race_page
from deepgames.report.reading import read_all
from deepgames.report.rendering import write_page
from deepgames.report.run import run_page


def write_report(*folders: str | Path, out: str | Path | None = None, figures: bool = True) -> Path:
    """Write an HTML report on a run, a sweep or a race, or one that compares runs and sweeps.

    The page is `report.html`, a single file that opens offline. Its curves are also saved beside
    it in `figures/`, as PNG and PDF.

    Args:
        *folders: One or more folders of runs or sweeps, each given once; or one of a race.
        out: A new or empty folder for the report. By default, the report on one folder goes into
            that folder, and a comparison goes into a new folder under runs/.
        figures: If false, write only the page, which is far quicker, and leave `figures/` alone.

    Returns:
        The path of the page.

    >>> from deepgames.report import write_report
    >>> write_report("runs/digits").as_posix()  # doctest: +SKIP
    'runs/digits/report.html'
    """
    paths = [Path(folder) for folder in folders]
    races = [path for path in paths if (path / RACE).is_file()]
    if races and len(paths) > 1:
        raise BadInput(f"{races[0]} is a race, which has a report of its own. Give it alone.")
    records = [] if races else read_all(paths)
    is_in_place = len(paths) == 1 and out is None
    folder = (
        paths[0] if is_in_place else create_folder(None if out is None else Path(out), "comparison")
    )
    require_writable(folder)
    if races:
        page = race_page(races[0])
    elif len(records) == 1:
        page = run_page(records[0])
    else:
        page = comparison_page(records, folder.resolve().name)
    path = write_page(page, folder / "report.html")
    if figures:
        save_figures(page, folder / "figures")
    return path
