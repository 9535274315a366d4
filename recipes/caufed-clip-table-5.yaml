format: 1
description: CauFed-CLIP's Table 5, which is its Table 1 with the sources' deviations.
extends: caufed-clip-table-1
