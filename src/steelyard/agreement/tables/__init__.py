"""Read tables of models' scores on benchmarks, in the forms in which people save them."""
