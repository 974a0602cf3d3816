# `snakemake --cores 8` makes the catalog of config/config.yaml, as `quantmill run` does. Your own rules can go below.

from quantmill import SNAKEFILE


module quantmill:
    snakefile:
        SNAKEFILE


use rule * from quantmill
