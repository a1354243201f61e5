"""`ui`: open MLflow on the store."""

from vlmx.core.checks import require_range
from vlmx.tracking.mlflow_logger import MlflowLogger
from vlmx.tracking.ui import serve


def main(*, logger: MlflowLogger, port: int) -> None:
    require_range("port", port, 1, 65535)
    serve(logger, port)
