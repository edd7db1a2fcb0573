import pytest

pytest.importorskip("bitsandbytes")
