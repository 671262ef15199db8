"""Model files: reading their headers, finding them, downloading them and converting them."""
