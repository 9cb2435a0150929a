"""Servers on loopback for the trackers' real clients.

MLflow's is the real one. Those of W&B and ClearML are stand-ins: they answer the requests in the
clients' sources, and keep only what the tests look at.
"""
import base64
import contextlib
import gzip
import json
import logging
import multiprocessing
import os
import socket
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PASSWORD = 'a long password'


def _serve_mlflow(folder, listener):
    (folder / 'auth.ini').write_text(
        f'[mlflow]\ndefault_permission = EDIT\ndatabase_uri = sqlite:///{folder}/users.db\n'
        f'admin_username = admin\nadmin_password = {PASSWORD}\nauth_cache_ttl_seconds = 600\n'
        'authorization_function = mlflow.server.auth:authenticate_request_basic_auth\n')
    os.environ.update(MLFLOW_AUTH_CONFIG_PATH=str(folder / 'auth.ini'),
                      MLFLOW_FLASK_SERVER_SECRET_KEY='toy',
                      _MLFLOW_SERVER_FILE_STORE=str(folder / 'served'),
                      _MLFLOW_SERVER_ARTIFACT_ROOT=str(folder / 'artifacts'))
    from mlflow.server import auth
    from werkzeug.serving import make_server

    app = auth.create_app()
    auth.store.create_user('editor', PASSWORD)
    logging.getLogger('werkzeug').setLevel(logging.ERROR)
    make_server('127.0.0.1', 0, app, threaded=True, fd=listener.fileno()).serve_forever()


@contextlib.contextmanager
def mlflow_server(folder):
    """Yields its address. Its users are `admin`, and `editor`, who may not delete runs."""
    with socket.create_server(('127.0.0.1', 0)) as listener:
        server = multiprocessing.get_context('fork').Process(target=_serve_mlflow,
                                                             args=(folder, listener))
        server.start()
        port = listener.getsockname()[1]
    try:
        yield f'http://127.0.0.1:{port}'
    finally:
        server.kill()
        server.join()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get('Content-Length') or 0))
        if self.headers.get('Content-Encoding') == 'gzip':
            body = gzip.decompress(body)
        with self.server.lock:
            code, answer = self.server.answer(self.path.partition('?')[0], body)
        text = json.dumps(answer).encode()
        with contextlib.suppress(OSError):  # the client was killed
            self.send_response(code)
            self.send_header('Content-Type', 'application/json')
            self.send_header('Content-Length', str(len(text)))
            self.end_headers()
            self.wfile.write(text)

    do_GET = do_PUT = do_POST

    def log_message(self, *args):
        pass


class _StandIn(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(('127.0.0.1', 0), _Handler)
        self.lock, self.url = threading.Lock(), f'http://127.0.0.1:{self.server_port}'
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *args):
        self.shutdown()
        self.server_close()


class WandbStandIn(_StandIn):
    def __init__(self):
        self.runs, self.deleted = {}, set()
        self.is_far = False  # so that rows are still on their way when a helper is ended
        super().__init__()

    @property
    def settings(self):
        return dict(WANDB_MODE='online', WANDB_BASE_URL=self.url, WANDB_API_KEY='0' * 40,
                    WANDB_ENTITY='team')

    def delete(self, name):
        self.deleted.add(name)
        del self.runs[name]

    def answer(self, path, body):
        request = json.loads(body or '{}')
        if path.endswith('/file_stream'):
            run = self.runs.get(path.split('/')[-2])
            if run is None or self.is_far:
                return 200, {}
            for name, chunk in request.get('files', {}).items():
                lines = list(map(json.loads, chunk['content'])) if '.json' in name else []
                if name == 'wandb-history.jsonl':
                    run['rows'] += lines
                elif name == 'wandb-summary.json':
                    run['summary'] = lines[-1]
            run['preempted'] = run['preempted'] or request.get('preempting', False)
            return 200, {}
        query, given = request.get('query', ''), request.get('variables') or {}
        if 'upsertBucket' in query:
            return self._upsert(given.get('name') or given['id'], given.get('config'))
        if 'deleteRun' in query:
            self.delete(given['id'])
            return 200, {'data': {'deleteRun': {'clientMutationId': None}}}
        name = given.get('name')
        run = self.runs.get(name)
        found = run and {
            'id': name, 'name': name, 'config': run['config'], 'wandbConfig': '{"t": 1}',
            'summaryMetrics': json.dumps(run['summary']), 'historyLineCount': len(run['rows']),
            'historyTail': json.dumps(list(map(json.dumps, run['rows'][-1:]))), 'eventsTail': '[]',
            'eventsLineCount': 0, 'logLineCount': 0, 'state': 'finished', 'projectId': '1'}
        return 200, {'data': {
            'viewer': {'id': '1', 'entity': 'team', 'username': 'toy', 'flags': '{}',
                       'teams': {'edges': []}},
            'serverInfo': {'features': []}, 'createRunFiles': {'uploadHeaders': [], 'files': []},
            'model': {'bucket': found}, 'project': {'run': found}}}

    def _upsert(self, name, config):
        if name in self.deleted:
            return 410, {'errors': [{'message': f'run {name} was previously created and deleted'}]}
        run = self.runs.setdefault(name, dict(rows=[], summary={}, config='{}', preempted=False))
        run['config'] = config or run['config']
        return 200, {'data': {'upsertBucket': {'bucket': {
            'id': name, 'name': name, 'displayName': name,
            'project': {'name': 'toy', 'entity': {'name': 'team'}}}}}}


class ClearmlStandIn(_StandIn):
    _STATES = dict(started='in_progress', stopped='stopped', completed='completed', failed='failed')

    def __init__(self):
        self.tasks, self.scalars, self.uploads = {}, {}, []
        super().__init__()

    @property
    def settings(self):
        return {'CLEARML_API_ACCESS_KEY': 'toy', 'CLEARML_API_SECRET_KEY': 'toy',
                **{f'CLEARML_{name}_HOST': self.url for name in ('API', 'WEB', 'FILES')}}

    def answer(self, path, body):
        call = path.rpartition('/')[2]
        if '.' not in call:  # the file server
            self.uploads.append(body.partition(b'filename="')[2].partition(b'"')[0].decode())
            return 200, {}
        try:
            code, data = 200, self._call(call, [json.loads(line) for line in body.splitlines()])
        except KeyError:
            code, data = 400, {}
        return code, {'data': data, 'meta': dict(
            id='1', trx='1', result_code=code, result_subcode=0, result_msg='', result_stack='',
            endpoint=dict(name=call, requested_version='2.23', actual_version='1.0'))}

    def _call(self, call, requests):
        request = requests[0] if requests else {}
        service, action = call.split('.')
        if call == 'auth.login':
            claims = dict(exp=time.time() + 1e6, api_version='2.23')
            return {'token': '.'.join(base64.urlsafe_b64encode(json.dumps(part).encode()).decode()
                                      .rstrip('=') for part in ({'alg': 'HS256'}, claims, {}))}
        if service == 'projects':
            project = {'id': '1', 'name': 'toy'}
            return {'projects': [project], 'project': project, 'id': '1'}
        if call == 'events.add_batch':
            for event in requests:
                if event['type'] == 'training_stats_scalar' and event['task'] in self.tasks:
                    task = self.tasks[event['task']]
                    self.scalars[task['id']][event['metric'], event['iter']] = event['value']
                    task['last_iteration'] = max(task['last_iteration'], event['iter'])
            return {'added': len(requests), 'errors': 0}
        if service != 'tasks':
            return {'id': '1', 'models': [], 'events': [], 'plots': [], 'total': 0, 'returned': 0}
        if action == 'create':
            name = uuid.uuid4().hex
            self.scalars[name], self.tasks[name] = {}, {
                'execution': {'artifacts': []}, 'output': {}, 'script': {}, 'models': {},
                **request, 'id': name, 'status': 'created', 'last_iteration': 0}
            return {'id': name}
        if action == 'get_all':
            return {'tasks': [self.tasks[name] for name in request.get('id', ())
                              if name in self.tasks]}
        task = self.tasks[request['task']]
        task['status'] = self._STATES.get(action, task['status'])
        if action == 'reset':
            self.scalars[task['id']].clear()
        elif action == 'delete':
            del self.tasks[task['id']]
        elif action == 'add_or_update_artifacts':
            task['execution']['artifacts'] += request['artifacts']
        elif action in ('edit', 'update') and 'system_tags' in request:
            task['system_tags'] = request['system_tags']
        return {'task': task, 'updated': 1, 'deleted': True, 'fields': {}, 'configurations': []}
