"""Serves, on a local port, the routes of the Hugging Face Hub and Jobs APIs that the real client uses.

The server records submitted jobs, but does not run them.
"""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_fakeAccessToken"
USER = "user"
_OAUTH_LIFETIME_SECONDS = 30 * 86400
_REPOSITORY_ROUTE = r"/api/(model|dataset|space)s/([^/]+/[^/]+)"


class FakeRepository:
    """A repository whose `history` holds the files of each commit, as bytes by path."""

    def __init__(self, private, files=()):
        self.private = private
        self.history = [dict(files)]

    @property
    def files(self):
        return self.history[-1]

    @property
    def revision(self):
        """The id of the last commit, which is its index in `history` in hexadecimal."""
        return f"{len(self.history) - 1:040x}"


class _RequestHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(f"{self.command} {self.path}")
        if self.headers.get("Authorization") != f"Bearer {self.server.token}" and self.path != "/oauth/token":
            self._respond({"error": "Invalid credentials"}, 401)
            return
        path = unquote(urlsplit(self.path).path)
        handlers_by_route = {
            "/api/whoami-v2": lambda: self._respond({"name": USER, "type": "user", "auth": self.server.token_info}),
            "/oauth/token": self._refresh_token,
            "/api/validate-yaml": lambda: self._respond({}),
            "/api/repos/create": self._create_repository,
            "/api/jobs/[^/]+": self._submit_or_list_jobs,
            r"/api/jobs/[^/]+/(\d+)": lambda job_id: self._respond(self._describe_job(int(job_id))),
            r"/api/jobs/[^/]+/\d+/logs": self._send_job_logs,
            f"{_REPOSITORY_ROUTE}(?:/(preupload|commit|tree|revision)/[^/]+(/.*)?)?": self._handle_repository_request,
            "/(datasets/)?([^/]+/[^/]+)/resolve/[^/]+/(.+)": self._send_file,
        }
        for route, handler in handlers_by_route.items():
            if match := re.fullmatch(route, path):
                handler(*match.groups())
                return
        self._respond({"error": f"no route {path}"}, 404)

    do_POST = do_HEAD = do_GET

    def _respond(self, content, status=200, **headers):
        """Send bytes as they are and any other `content` as JSON. An underscore in a header's name becomes a hyphen."""
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def _refresh_token(self):
        self._respond({"access_token": self.server.token, "expires_in": _OAUTH_LIFETIME_SECONDS})

    def _build_repository_url(self, repository_type, name):
        prefix = "" if repository_type == "model" else f"{repository_type}s/"
        return f"{self.server.url}/{prefix}{name}"

    def _create_repository(self):
        request = json.loads(self.body)
        repository_type = request.get("type", "model")
        name = f"{request['organization'] or USER}/{request['name']}"
        key = repository_type, name
        status = 409 if key in self.server.repositories else 200
        self.server.repositories.setdefault(key, FakeRepository(private=request.get("visibility") == "private"))
        self._respond({"url": self._build_repository_url(repository_type, name)}, status)

    def _handle_repository_request(self, repository_type, name, action, directory):
        repository = self.server.repositories.get((repository_type, name))
        if repository is None:
            self._respond({}, 404, X_Error_Code="RepoNotFound")
        elif action == "preupload":
            files = json.loads(self.body)["files"]
            self._respond({"files": [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in files]})
        elif action == "commit":
            self._apply_commit(repository)
            url = f"{self._build_repository_url(repository_type, name)}/commit/{repository.revision}"
            self._respond({"commitUrl": url, "commitOid": repository.revision})
        elif action == "tree":
            entries = [
                {"type": "file", "path": path, "size": len(content), "oid": ""}
                for path, content in repository.files.items()
                if f"/{path}".startswith(directory or "")
            ]
            self._respond(entries)
        else:
            siblings = [{"rfilename": path} for path in repository.files]
            self._respond({"id": name, "private": repository.private, "sha": repository.revision, "siblings": siblings})

    def _apply_commit(self, repository):
        files = dict(repository.files)
        for operation in map(json.loads, self.body.splitlines()):
            if operation["key"] == "file":
                files[operation["value"]["path"]] = base64.b64decode(operation["value"]["content"])
            elif operation["key"] == "deletedFile":
                del files[operation["value"]["path"]]
        repository.history.append(files)

    def _send_file(self, dataset_prefix, name, path):
        repository = self.server.repositories.get(("dataset" if dataset_prefix else "model", name))
        if repository is None:
            self._respond({}, 404, X_Error_Code="RepoNotFound")
        elif (content := repository.files.get(path)) is None:
            self._respond({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=repository.revision)
        else:
            self._respond(content, X_Repo_Commit=repository.revision, ETag=f'"{hashlib.sha256(content).hexdigest()}"')

    def _describe_job(self, job_id):
        owner = {"id": "1", "name": USER, "type": "user"}
        return {"id": str(job_id), "owner": owner, "status": {"stage": self.server.job_stage, "message": None}}

    def _submit_or_list_jobs(self):
        jobs = self.server.jobs
        if self.command == "POST":
            jobs.append(json.loads(self.body))
            self._respond(self._describe_job(len(jobs) - 1))
        elif self.server.job_stage == "RUNNING":
            self._respond([self._describe_job(job_id) for job_id in range(len(jobs))])
        else:
            self._respond([])

    def _send_job_logs(self):
        events = ({"data": line, "timestamp": "2027-01-01T00:00:00.000Z"} for line in self.server.job_log_lines)
        self._respond("".join(f"data: {json.dumps(event)}\n\n" for event in events).encode())


class FakeHubServer(ThreadingHTTPServer):
    """A Hub that serves from a thread until its context exits.

    Attributes:
        repositories: The `FakeRepository` of each (type, name).
        token: The only valid access token. A refresh of an OAuth token returns it.
        token_info: The `auth` object that describes that token.
        requests: The method and path of each request received.
        jobs: The body of each job submission. A job's id is its index.
        job_stage: The status that every job reports.
        job_log_lines: The log that every job reports.
        endpoint_env: The environment variables that direct the client to this server.
        env: `endpoint_env` with a valid token, and with `home_directory` as the client's cache.
    """

    def __init__(self, home_directory):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.token = TOKEN
        self.token_info = {"type": "access_token"}
        self.requests = []
        self.jobs = []
        self.job_stage = "COMPLETED"
        self.job_log_lines = []
        self.endpoint_env = {"HF_ENDPOINT": self.url, "HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        self.env = self.endpoint_env | {"HF_HOME": str(home_directory), "HF_TOKEN": TOKEN}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
