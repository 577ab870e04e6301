"""Devices behind TVM's RPC tracker: serving them, leasing them and running packages on them.

Only the tracker's own process imports TVM.
"""

from tvmdeploy.rpc.connection import TrialError
from tvmdeploy.rpc.farm import Farm, existing_farm, open_farm
from tvmdeploy.rpc.worker import Worker, WorkerResult

__all__ = ["Farm", "TrialError", "Worker", "WorkerResult", "existing_farm", "open_farm"]
