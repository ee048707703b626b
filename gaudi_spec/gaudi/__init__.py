"""All that imports optimum.habana or habana_frameworks, and only when an HPU is used."""
