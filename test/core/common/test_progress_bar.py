import subprocess
import sys


def test_progress_bar_starts_no_resource_tracker():
    program = (
        "import multiprocessing, psutil; from edgeyolo_core.common.progress_bar import ProgressBar\n"
        # Python 3.14's default.
        "multiprocessing.set_start_method('forkserver')\n"
        "print(list(ProgressBar(range(2))), psutil.Process().children())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[0, 1] []\n"
