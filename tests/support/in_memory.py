"""In-memory replacements for the bucket and the commit log, for simulations of the iteration logic."""

from gradchord.config.errors import CorruptObjectError
from gradchord.tasks.messages import BlobUrl
from gradchord.tasks.transfer import describe_blob


class InMemoryStore:
    """A presigned URL is the object's key."""

    def __init__(self):
        self.objects = {}
        self.read_keys = []

    def put(self, key, content):
        self.objects[key] = content
        return describe_blob(content)

    def get(self, key, blob):
        self.read_keys.append(key)
        if describe_blob(content := self.get_manifest(key)).sha256 != blob.sha256:
            raise CorruptObjectError(f"{key} does not match its digest")
        return content

    def get_manifest(self, key):
        if key not in self.objects:
            raise CorruptObjectError(f"{key} is missing")
        return self.objects[key]

    def put_file(self, key, path):
        self.put(key, path.read_bytes())

    def get_file(self, key, path):
        path.write_bytes(self.get_manifest(key))

    def copy_object(self, source, target):
        self.put(target, self.get_manifest(source))

    def presign_download(self, key, blob):
        return BlobUrl(url=key, size=blob.size, sha256=blob.sha256)

    def presign_upload(self, key, size, lifetime):
        return key

    def contains_all(self, prefix, digests):
        return all(prefix + digest in self.objects for digest in digests)

    def list_job_keys(self, job_id, area):
        return sorted(key for key in self.objects if key.startswith(f"jobs/{job_id}/{area}/"))

    def delete_objects(self, keys):
        for key in list(keys):
            del self.objects[key]

    def flush(self):
        pass


class InMemoryCommitLog:
    def __init__(self):
        self.commits = []

    def commit_iteration(self, job, record, units):
        assert record.iteration == len(self.commits) + 1
        self.commits.append((record, units))

    def iter_iterations(self, job, start=1):
        return (record for record, _ in self.commits if record.iteration >= start)

    def get_committed_units(self, job, iteration):
        return self.commits[iteration - 1][1]

    def record_dispatch(self, job, iteration, units):
        pass

    def register_worker(self, heartbeat):
        pass
