"""Examples in the forms that people hold them in. The tools and the exporter both read here."""
