"""The HTTP routes, all of which only read. A handler's docstring is its description in the OpenAPI document."""

import threading
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, Literal

import orjson
from cachetools import TTLCache
from fastapi import FastAPI, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles

from pagecast.stream.core.errors import UnknownPageError
from pagecast.stream.core.outputs import SITE_NAME
from pagecast.stream.core.records import MAX_PAGE_BYTES
from pagecast.stream.core.settings import DEFAULT_LEVEL, MAX_LEVEL
from pagecast.stream.modeling.query import SortOrder
from pagecast.stream.pipeline.handle import EngineHandle
from pagecast.stream.pipeline.query import PipelineQuery
from pagecast.web import metrics, responses, schemas
from pagecast.web.schemas import Paged

STATIC_DIRECTORY = Path(__file__).with_name("static")
MAX_HORIZON = 10_000
MAX_ITEMS = 5000
MAX_OFFSET = 10**9
CACHE_TTL_S = 30
MAX_CACHED_RESPONSES = 200

PageName = Annotated[str, Query(max_length=MAX_PAGE_BYTES, description="A page, or (site).", examples=[SITE_NAME])]
Horizon = Annotated[int | None, Query(ge=1, le=MAX_HORIZON, description="Buckets. By default, the run's.")]
Limit = Annotated[int, Query(ge=1, le=MAX_ITEMS)]
Offset = Annotated[int, Query(ge=0, le=MAX_OFFSET)]
_NOT_READY = "The model is starting, or moving to another worker."
_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    401: {"model": schemas.Problem, "description": "The token is missing or wrong."},
    404: {"model": schemas.Problem, "description": "There is no such page."},
    422: {"model": schemas.Problem, "description": "A parameter is invalid."},
    503: {"model": schemas.Problem, "description": _NOT_READY},
}


def create_app(handle: EngineHandle, metric_pages: Sequence[str]) -> FastAPI:
    """Return the application that serves the engine behind `handle`, with page metrics for `metric_pages`."""
    app = FastAPI(title="pagecast", version=metadata.version("pagecast"), docs_url=None, redoc_url=None)
    collector = metrics.MetricsCollector(handle, metric_pages)
    cache = TTLCache[tuple[object, str, str], bytes](MAX_CACHED_RESPONSES, CACHE_TTL_S)
    cache_lock = threading.Lock()

    def require_query() -> PipelineQuery:
        """Return the query interface of the running pipeline, or fail the request with status 503."""
        pipeline = handle.pipeline
        if pipeline is None:
            raise HTTPException(503, _NOT_READY, {"Retry-After": "2"})
        return PipelineQuery(pipeline)

    def respond_from_cache(request: Request, build_body: Callable[[PipelineQuery], object]) -> Response:
        """Return the result of `build_body` as JSON, or fail the request with status 503 if there is no pipeline.

        The body is cached by URL until the next bucket closes, and for at most `CACHE_TTL_S`.
        """
        query = require_query()
        key = (query.version, request.url.path, request.url.query)
        with cache_lock:
            body = cache.get(key)
        if body is None:
            body = orjson.dumps(build_body(query), option=orjson.OPT_SERIALIZE_NUMPY)
            with cache_lock:
                cache[key] = body
        return Response(body, media_type="application/json")

    @app.exception_handler(RequestValidationError)
    def report_invalid_parameters(_: Request, error: RequestValidationError) -> Response:
        """Return status 422, with each invalid parameter named in one string."""
        return JSONResponse({"detail": " ".join(f"{item['loc'][-1]}: {item['msg']}." for item in error.errors())}, 422)

    @app.exception_handler(UnknownPageError)
    def report_unknown_page(_: Request, error: UnknownPageError) -> Response:
        """Return status 404 with the error's message."""
        return JSONResponse({"detail": str(error)}, 404)

    # A route's `name` is part of its operation id, from which clients are generated.
    @app.get("/api/forecast", name="forecast", response_model=schemas.Forecast, responses=_ERROR_RESPONSES)
    def get_forecast(
        request: Request,
        page: PageName = SITE_NAME,
        horizon: Horizon = None,
        level: Annotated[float, Query(ge=1, le=MAX_LEVEL, description="The interval's percentage.")] = DEFAULT_LEVEL,
    ) -> Response:
        """The forecast record, from the bucket after the last closed one."""
        return respond_from_cache(request, lambda query: query.forecast_page(page, horizon, level))

    @app.get("/api/pages", name="pages", response_model=Paged[schemas.Page], responses=_ERROR_RESPONSES)
    def list_pages(
        request: Request,
        search: Annotated[str, Query(max_length=500, description="Any part of a name, in any letter case.")] = "",
        sort: SortOrder = "views",
        limit: Limit = 100,
        offset: Offset = 0,
    ) -> Response:
        """The pages with a model: by total views, by the last bucket's absolute score, or by name."""
        return respond_from_cache(request, lambda query: responses.build_page_list(query, search, sort, offset, limit))

    @app.get("/api/history", name="history", response_model=schemas.History, responses=_ERROR_RESPONSES)
    def get_history(request: Request, page: PageName = SITE_NAME, limit: Limit = 500, offset: Offset = 0) -> Response:
        """A page's recent buckets beside their forecasts, newest first."""
        return respond_from_cache(request, lambda query: responses.build_history(query, page, offset, limit))

    @app.get("/api/explain", name="explain", response_model=schemas.Explanation, responses=_ERROR_RESPONSES)
    def get_explanation(request: Request, page: PageName = SITE_NAME) -> Response:
        """The components of a page's forecast, and its last impulses."""
        return respond_from_cache(request, lambda query: responses.build_explanation(query, page))

    csv_responses: dict[int | str, dict[str, Any]] = _ERROR_RESPONSES | {200: {"content": {"text/csv": {}}}}

    @app.get("/api/download", name="download", response_class=Response, responses=csv_responses)
    def download_csv(page: PageName = SITE_NAME, horizon: Horizon = None) -> Response:
        """A page's recent buckets and its forecast, as CSV."""
        body = responses.build_csv(require_query(), page, horizon, MAX_ITEMS)
        headers = {"Content-Disposition": 'attachment; filename="pagecast.csv"'}
        return Response(body, media_type="text/csv", headers=headers)

    @app.get("/api/incidents", name="incidents", response_model=Paged[schemas.Incident], responses=_ERROR_RESPONSES)
    def list_incidents(
        status: Literal["firing", "resolved"] | None = None, limit: Limit = 100, offset: Offset = 0
    ) -> Any:
        """The open incidents, then the last resolved ones."""
        incidents = [incident for incident in require_query().list_incidents() if status in (None, incident["status"])]
        return responses.paginate_items(incidents, offset, limit)

    @app.get("/api/accuracy", name="accuracy", response_model=Paged[schemas.Score], responses=_ERROR_RESPONSES)
    def get_accuracy(request: Request, limit: Limit = 100, offset: Offset = 0) -> Response:
        """The errors of trial forecasts beside those of the baselines, in percent, by horizon."""
        return respond_from_cache(request, lambda query: responses.paginate_items(query.get_scores(), offset, limit))

    @app.get("/api/status", name="status", response_model=schemas.Status, responses={401: _ERROR_RESPONSES[401]})
    async def get_status() -> Any:
        """The run's progress, and how many records were counted, filtered and rejected."""
        return responses.build_status(handle)

    @app.get("/healthz", name="healthz")
    async def check_liveness() -> dict[str, bool]:
        """The process responds."""
        return {"alive": True}

    @app.get("/readyz", name="readyz", responses={503: _ERROR_RESPONSES[503]})
    async def check_readiness() -> dict[str, bool]:
        """The API responds, from this worker or through it."""
        require_query()
        return {"ready": True}

    @app.get("/metrics", include_in_schema=False)
    def get_metrics() -> Response:
        """Return the Prometheus metrics in the text format."""
        return Response(collector.render_text(), media_type=metrics.CONTENT_TYPE)

    @app.get("/", include_in_schema=False)
    async def get_index_page() -> Response:
        """Return the web page's HTML."""
        return FileResponse(STATIC_DIRECTORY / "index.html")

    app.mount("/static", StaticFiles(directory=STATIC_DIRECTORY))
    return app
