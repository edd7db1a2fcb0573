"""`compat-patches run` puts this folder on PYTHONPATH, so every Python that the command starts runs this file.

That may be an old Python, or another environment's. So the syntax is plain, and the package loads by its path.
"""

import os
import sys

here = os.path.dirname(os.path.abspath(__file__))
this_module = sys.modules.pop(__name__)
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
try:
    __import__(__name__)  # the sitecustomize that this one hides
except ImportError as error:
    if getattr(error, "name", __name__) != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, this_module)
    if sys.hexversion >= 0x03090000 and "compat_patches" not in sys.modules:
        from importlib import machinery, util

        spec = machinery.PathFinder.find_spec("compat_patches", [os.path.dirname(os.path.dirname(here))])
        if spec and spec.loader:
            sys.modules[spec.name] = util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[spec.name])
