"""Formats that the product does not have, each unlike its own. They show that a format needs only a file and an entry.

Each file has the layout too, which in the product would be in compat_patches/formats.
"""

from compat_patches.formats import FORMATS

from .block_fp8 import BlockFp8Layout, BlockFp8Tiling
from .fp4 import Mxfp4Layout, Mxfp4Tiling, Nvfp4Layout, Nvfp4Tiling
from .nf4 import Nf4Layout, Nf4Tiling

ENTRIES = {BlockFp8Layout: BlockFp8Tiling, Nvfp4Layout: Nvfp4Tiling, Mxfp4Layout: Mxfp4Tiling, Nf4Layout: Nf4Tiling}

for layout in ENTRIES:
    del FORMATS[layout.name]  # other tests go through all of those
