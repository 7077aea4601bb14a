"""The release number, which the package's metadata and every report take from here."""

VERSION = "0.3.0"
