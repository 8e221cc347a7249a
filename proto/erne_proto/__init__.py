"""Erne's gRPC client. These names and `erne_proto.inference_pb2` are the public Python interface."""

from erne_proto.client import AsyncClient, Client, Options
from erne_proto.inference_pb2 import GenerateResponse, ModelInfo

__all__ = ["AsyncClient", "Client", "GenerateResponse", "ModelInfo", "Options"]
