"""Ask the ensemble at the given URL one query after another, until Ctrl-C."""

import sys
import time
from contextlib import suppress
from urllib.request import urlopen

with suppress(KeyboardInterrupt):
    while True:
        urlopen(f"{sys.argv[1]}/v2/models/search/generate", b'{"IN": [1, 2, 3, 4]}').close()
        time.sleep(0.01)
