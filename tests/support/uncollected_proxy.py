"""The real program without its garbage collector. It keeps a count of its jobs in a file."""

import gc
import sys
import threading
import time
from pathlib import Path

from outrider_cli.main import main
from outrider_proxy.routing.job import Job


def count_jobs(file):
    while True:
        if file.with_suffix(".asked").exists():
            file.write_text(str(sum(type(each) is Job for each in gc.get_objects())))
            file.with_suffix(".asked").unlink()
        time.sleep(0.01)


if __name__ == "__main__":
    gc.disable()
    gc.collect = lambda *_: 0
    threading.Thread(target=count_jobs, args=[Path(sys.argv.pop(1))], daemon=True).start()
    main()
