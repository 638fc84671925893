"""A keras-hub preprocessor as a file for the `tokenizers` library, which keras-hub installs."""
