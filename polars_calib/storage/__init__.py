"""Files: data sets to read, outputs that appear whole, and stored fits."""
