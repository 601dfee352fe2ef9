"""S3 (moto) and a small GCS on loopback. Both can play a bucket whose reader may not list it."""

import json
import re
import threading
from collections import Counter
from contextlib import contextmanager

from werkzeug.serving import WSGIRequestHandler, make_server
from werkzeug.wrappers import Request, Response


class _Quiet(WSGIRequestHandler):
    def log(self, *_):
        pass


@contextmanager
def serving(application):
    """Sets `application.url`."""
    server = make_server("127.0.0.1", 0, application, threaded=True, request_handler=_Quiet)
    application.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield application
    finally:
        server.shutdown()
        server.server_close()


class _Bucket:
    """Counts requests as "list", "stat" or "read". To those who may not list, a missing name is forbidden."""

    url = ""

    def __init__(self):
        self.may_list = True
        self.failures_left = 0
        self.unpaid_reads = 0
        self.requests = Counter()

    def __call__(self, environ, start_response):
        request = Request(environ)
        self.requests[kind := self.kind_of(request)] += 1
        self.unpaid_reads += kind == "read" and "X-Amz-Request-Payer" not in request.headers
        if self.failures_left > 0:
            self.failures_left -= 1
            return Response(status=503)(environ, start_response)
        response = self.answer(request)
        if not self.may_list and (kind == "list" or response.status_code == 404):
            response = Response(self.DENIED, 403)
        return response(environ, start_response)


class S3Mock(_Bucket):
    DENIED = "<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
    protocol = "s3"

    def __init__(self):
        from moto.server import create_backend_app

        super().__init__()
        self._moto = create_backend_app("s3")

    @property
    def options(self):
        return {"key": "id", "secret": "hush", "endpoint_url": self.url}

    def upload(self, folder, prefix):
        import s3fs

        filesystem = s3fs.S3FileSystem(**self.options)
        filesystem.makedirs("bucket", exist_ok=True)
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            filesystem.pipe_file(f"bucket/{prefix}/{path.relative_to(folder)}", path.read_bytes())

    def kind_of(self, request):
        return "list" if "list-type" in request.args else "stat" if request.method == "HEAD" else "read"

    def answer(self, request):
        return Response.from_app(self._moto, request.environ, buffered=True)


class GcsMock(_Bucket):
    """The calls of the JSON API that gcsfs makes to read one bucket."""

    DENIED = json.dumps({"error": {"code": 403, "message": "The caller does not have storage.objects.list access."}})
    protocol = "gs"

    def __init__(self):
        super().__init__()
        self._objects = {}
        self._generations = Counter()
        self.metageneration = 1

    @property
    def options(self):
        return {"token": "anon", "project": "none", "endpoint_url": self.url}

    def upload(self, folder, prefix):
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            self._objects[name := f"{prefix}/{path.relative_to(folder)}"] = path.read_bytes()
            self._generations[name] += 1

    def kind_of(self, request):
        return "list" if request.path.endswith("/o") else "read" if "alt" in request.args else "stat"

    def answer(self, request):
        if self.kind_of(request) == "list":
            return self._listing(request.args.get("prefix", ""), request.args.get("delimiter"))
        if (name := request.path.partition("/o/")[2]) not in self._objects:
            return Response(status=404)
        if self.kind_of(request) == "stat":
            return Response(json.dumps(self._about(name)))
        generation = str(self._generations[name])
        if request.args.get("ifGenerationMatch", generation) != generation:
            return Response(status=412)
        first, last = map(int, re.findall(r"\d+", request.headers["Range"]))
        return Response(self._objects[name][first : last + 1], 206, {"X-Goog-Generation": generation})

    def _about(self, name):
        generation, size = str(self._generations[name]), str(len(self._objects[name]))
        etag = f"{generation}-{self.metageneration}"
        return {"bucket": "bucket", "name": name, "size": size, "generation": generation, "etag": etag}

    def _listing(self, prefix, delimiter):
        items, folders = [], set()
        for name in sorted(name for name in self._objects if name.startswith(prefix)):
            folder, slash, _ = name.removeprefix(prefix).partition("/")
            if delimiter and slash:
                folders.add(f"{prefix}{folder}/")
            else:
                items.append(self._about(name))
        return Response(json.dumps({"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}))
