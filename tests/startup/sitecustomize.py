"""Python runs this at the start of every process of a test: `conftest.py` puts it on PYTHONPATH.

Importing torch and Flower makes about a million objects that live until the process ends. By
default the garbage collector walks them again and again during the imports, and once more at exit.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
