"""Applies admission control to `Score` and `GetRubric`, which have no flow-control window."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from rubricd.protos import api_pb2 as api
from rubricd.rubrics import limits
from rubricd.server.admission import AdmissionController, AdmissionError

_SERVICE = api.DESCRIPTOR.services_by_name["Rubricd"].full_name
_LIMITED_METHODS = (f"/{_SERVICE}/Score", f"/{_SERVICE}/GetRubric")


class AdmissionInterceptor(grpc.aio.ServerInterceptor):
    """Rejects the calls that `admission` does not admit, with RESOURCE_EXHAUSTED."""

    def __init__(self, admission: AdmissionController) -> None:
        self._admission = admission

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        handler = await continuation(handler_call_details)
        if handler_call_details.method not in _LIMITED_METHODS:
            return handler
        behavior = handler.unary_stream or handler.unary_unary

        async def handle_call(request: limits.Request, context: Any) -> Any:
            try:
                with self._admission.admit_call(limits.estimate_request_cost(request)):
                    return await behavior(request, context)
            except AdmissionError as error:
                await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))

        codecs = handler.request_deserializer, handler.response_serializer
        if handler.response_streaming:
            return grpc.unary_stream_rpc_method_handler(handle_call, *codecs)
        return grpc.unary_unary_rpc_method_handler(handle_call, *codecs)
