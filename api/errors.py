"""Every exception class. docs/errors.md says what causes each."""

from .ir.errors import *
