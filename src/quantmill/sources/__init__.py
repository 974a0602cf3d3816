"""These jobs prepare what variants are made from: engines, models, their references and corpora."""
