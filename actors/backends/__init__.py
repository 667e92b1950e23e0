"""Language model back ends. Each module imports its own heavy libraries, so this file imports none of them."""
