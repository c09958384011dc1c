"""Scripts that measure what the docs report."""

import lightning_ood  # noqa: F401 (It turns the libraries' telemetry off, so it goes before them.)
