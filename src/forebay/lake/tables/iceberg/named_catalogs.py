"""A REST, Glue or SQL catalog, which a sink's `options` name.

The lake records which catalog has each table, less any secret. So commands find the table with
no settings, and two collectors can't keep one folder in two catalogs.
"""

# pyiceberg's models take their fields by name too, which mypy can't see.
# mypy: disable-error-code="call-arg"

import contextlib
import functools
import io
import json
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import pyiceberg.catalog
from pydantic import TypeAdapter
from pyiceberg import exceptions
from pyiceberg.catalog.rest import RestCatalog
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.table import Table, update
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.utils.config import Config, merge_config
from xxhash import xxh3_64_hexdigest

from forebay.config.clients import (
    Options,
    hide_secrets,
    resolve_options,
    scheme_of,
    without_secrets,
)
from forebay.errors import BadSettings, Failure, Reason, one_line, reason_of
from forebay.lake.stores.base import Store
from forebay.lake.tables.iceberg.catalogs import Catalog, LakeCatalog, Version
from forebay.lake.tables.iceberg.files import LOG, LakeFiles, get_if_there

_DEFAULT_NAME = "forebay"  # of the catalog and of the namespace
_REQUEST_SECONDS = 30
_WAITS_SECONDS = (0.02, 0.05, 0.1, 0.2, 0.5, 1, 1)
_UPDATES = TypeAdapter(list[update.TableUpdate])
# Only these are written to the lake, or believed when read from it.
_PUBLIC = (
    *("type", "uri", "name", "namespace", "warehouse", "prefix", "glue.id", "glue.region"),
    *("glue.endpoint", "rest.sigv4-enabled", "rest.signing-name", "rest.signing-region"),
)
_ADDRESSES = {"uri", "glue.endpoint"}
_AT_AWS = re.compile(r"https://(glue|s3tables)\.[a-z]+(-[a-z]+)+-\d\.amazonaws\.com(/.*)?")
_NESTED = ("auth", "ssl")  # pyiceberg wants tables for these, and dotted keys for the rest
_REASONS = {
    "UnauthorizedError OAuthError AuthorizationExpiredError NoCredentialsError": Reason.CREDENTIALS,
    "ForbiddenError AccessDeniedException": Reason.ACCESS_DENIED,
    "ServerError ServiceUnavailableError CommitStateUnknownException": Reason.UNAVAILABLE,
    "ConnectionError Timeout EndpointConnectionError OperationalError": Reason.UNREACHABLE,
}


def find_catalog(store: Store, stream: str, writable: bool) -> Catalog:
    path = f"{stream}/{LOG}/catalog.json"
    given = _public(store.table_options)
    if (record := get_if_there(store, path)) is None and writable:
        if store.lacks_catalog:
            raise Failure(
                f"the table {stream} is yet to be made in its collector's catalog: "
                "give the settings file that names it, with --config"
            )
        if store.table_options:  # a wrong one must not be recorded
            NamedCatalog(store, stream, store.table_options).load()
        store.create(path, io.BytesIO(msgspec.json.encode(given)))
        record = store.get(path)
    recorded = _public(msgspec.json.decode(record or b"{}", type=dict[str, str]))
    if not recorded:
        if writable and store.table_options:
            raise BadSettings(
                f"{store.url}/{stream} keeps its catalog in the lake, and can't move to another: "
                "remove the sink's options, or give it a new lake"
            )
        return LakeCatalog(store, stream)
    catalog = NamedCatalog(store, stream, store.table_options or _at_own_address(recorded))
    if writable and store.table_options and given != recorded:  # as when its address has changed
        if not catalog.load():
            raise BadSettings(
                f"{store.url}/{stream} belongs to the catalog in {path}, and the one in the "
                "sink's options has no such table: correct the options, or register it there"
            )
        store.put(path, io.BytesIO(msgspec.json.encode(given)))
    return catalog


def _at_own_address(recorded: Options) -> Options:
    """Whoever can write to a lake must not choose where the secrets of its readers are sent."""
    name = recorded.get("name", _DEFAULT_NAME)
    own = _own_settings(name)
    for key in sorted(_ADDRESSES & recorded.keys() - own.keys()):
        address = recorded[key]
        gets_aws_keys = key == "glue.endpoint" or "rest.sigv4-enabled" in recorded
        # A database's client finds the machine's passwords by itself.
        gets_secrets = own.keys() - _PUBLIC or scheme_of(address) not in ("http", "https", "sqlite")
        if gets_secrets or (gets_aws_keys and not _AT_AWS.fullmatch(address)):
            variable = f"PYICEBERG_CATALOG__{name}__{key.replace('.', '__')}".upper()
            raise BadSettings(
                f"only the lake says that the catalog {name} is at {address}. If that may have "
                f"this machine's credentials, set {variable} to it"
            )
    return recorded | {key: own[key] for key in _ADDRESSES & own.keys()}


def _own_settings(name: str) -> Options:
    """From PyIceberg's variables and its file."""
    return dict(Config().get_catalog_config(name) or {})


def check_catalog(store: Store) -> None:
    NamedCatalog(store, "", store.table_options).make_namespace()


class NamedCatalog(Catalog):
    """Some catalogs, as SeaweedFS 4.18, accept both of two commits that meet, and lose one.

    So only one commit is ever sent for each version: the one in the "claim" that was created for it
    in the lake. Any writer may send that, so a claim holds nobody up for long.
    """

    def __init__(self, store: Store, stream: str, options: Options) -> None:
        super().__init__(store, stream)
        self._options = options
        properties = resolve_options(options) | LakeFiles.options(store)
        self._namespace = tuple(str(properties.pop("namespace", _DEFAULT_NAME)).split("."))
        self._identifier = (*self._namespace, stream)
        self._name = str(properties.get("name", _DEFAULT_NAME))
        self._uri = str(properties.get("uri", ""))
        if self._uri and not scheme_of(self._uri):  # its password couldn't be told from the rest
            raise BadSettings("a catalog's uri must start with its scheme, such as https://")
        with self._plain_errors():
            self._client = _connect(json.dumps(properties, default=str))

    def make_namespace(self) -> None:
        with self._plain_errors():
            if not self._client.namespace_exists(self._namespace):  # which needs fewer rights
                self._client.create_namespace_if_not_exists(self._namespace)

    def load(self, known: Version | None = None) -> Version | None:
        with self._plain_errors():
            try:
                table = self._client.load_table(self._identifier)
            except (exceptions.NoSuchTableError, exceptions.NoSuchNamespaceError):
                return None
        # Else this is a copy of the lake, or another lake has the same namespace.
        if table.metadata.location.rstrip("/") != self.location:
            raise Failure(
                f"the catalog's {'.'.join(self._identifier)} is at {table.metadata.location}, not "
                f"at {self.location}: give each lake a namespace of its own, in the sink's options"
            )
        return _version(table.metadata, table.metadata_location)

    def create(self, schema: Schema, spec: PartitionSpec, properties: dict[str, str]) -> None:
        is_first = self.store.create(f"{self.folder}/claim-0-{'0' * 16}.json", io.BytesIO(b"[]"))
        if not is_first and self._moves_on_from(None):
            return
        self.make_namespace()
        with self._plain_errors(), contextlib.suppress(exceptions.TableAlreadyExistsError):
            self._client.create_table(
                self._identifier, schema, self.location, spec, properties=properties
            )

    def commit(self, base: Version, updates: Sequence[update.TableUpdate]) -> Version | None:
        claim = self._claim_path(base)
        if self.store.create(claim, io.BytesIO(_UPDATES.dump_json(list(updates), by_alias=True))):
            return self._send(base, updates)
        self.settled(base)
        return None

    def settled(self, version: Version) -> Version:
        claim = self._claim_path(version)
        if not (claimed := get_if_there(self.store, claim)):
            return version
        if not self._moves_on_from(claim):  # its writer may have died
            self._send(version, _UPDATES.validate_json(claimed))
        return self.load() or version

    def _claim_path(self, base: Version) -> str:
        """Each of our commits changes it, and so does any other that could make a claim invalid."""
        metadata = base.metadata
        state = [metadata.table_uuid, metadata.current_snapshot_id, metadata.current_schema_id]
        state += [metadata.default_spec_id, *sorted(s.snapshot_id for s in metadata.snapshots)]
        digest = xxh3_64_hexdigest(str(state).encode())
        return f"{self.folder}/claim-{metadata.next_sequence_number()}-{digest}.json"

    def _moves_on_from(self, claim: str | None) -> bool:
        """Waits a while for the writer that has the claim."""
        for seconds in _WAITS_SECONDS:
            time.sleep(seconds)
            if (version := self.load()) and self._claim_path(version) != claim:
                return True
        return False

    def _send(self, base: Version, updates: Sequence[update.TableUpdate]) -> Version | None:
        metadata = base.metadata
        # Marks change only along with the snapshot, so these also prove that they have not.
        requirements = (
            update.AssertTableUUID(uuid=metadata.table_uuid),
            update.AssertRefSnapshotId(ref="main", snapshot_id=metadata.current_snapshot_id),
            update.AssertCurrentSchemaId(current_schema_id=metadata.current_schema_id),
            update.AssertDefaultSpecId(default_spec_id=metadata.default_spec_id),
        )
        files = LakeFiles(LakeFiles.options(self.store))
        table = Table(self._identifier, metadata, "", files, self._client)
        with self._plain_errors(), contextlib.suppress(exceptions.CommitFailedException):
            done = self._client.commit_table(table, requirements, tuple(updates))
            return _version(done.metadata, done.metadata_location)
        return None

    @contextlib.contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except Failure:
            raise
        except Exception as error:  # of requests, boto3, SQLAlchemy or a database's driver
            kinds = {kind.__name__ for kind in type(error).__mro__}
            reasons = (reason for names, reason in _REASONS.items() if kinds & {*names.split()})
            text, own = one_line(error), _own_settings(self._name)
            for uri, options in ((self._uri, self._options), (own.get("uri"), own)):
                text = hide_secrets(text, uri or "glue://", options)
            where = _public(self._options).get("uri", "of the sink's options")
            raise Failure(f"the catalog {where}: {text}", next(reasons, reason_of(error))) from None


@functools.lru_cache(16)
def _connect(properties_json: str) -> pyiceberg.catalog.Catalog:
    """Once for all tables and batches, since that takes requests."""
    properties: dict[str, Any] = {}
    for key, value in json.loads(properties_json).items():
        *tables, last = key.split(".") if key.partition(".")[0] in _NESTED else [key]
        table = functools.reduce(lambda table, key: table.setdefault(key, {}), tables, properties)
        table[last] = value if tables else _text(value)
    name = properties.pop("name", _DEFAULT_NAME)
    properties = {**merge_config(_own_settings(name), properties)}
    for key, value in properties.items():
        if isinstance(value, str):  # a secret from a file ends in a line break
            properties[key] = value.strip()
    if properties.get("type", "rest") == "rest" and properties.get("uri", "").startswith("http"):
        return _Rest(name, **properties)
    return pyiceberg.catalog.load_catalog(name, **properties)


class _Rest(RestCatalog):
    def _create_session(self) -> Any:
        """pyiceberg would wait for ever for a reply."""
        session: Any = super()._create_session()
        session.request = functools.partial(session.request, timeout=_REQUEST_SECONDS)
        return session


def _public(options: Options) -> dict[str, str]:
    found = {key: _text(value) for key, value in resolve_options(options).items() if key in _PUBLIC}
    return {key: without_secrets(value) for key, value in found.items()}


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _version(metadata: TableMetadata, location: str) -> Version:
    number = re.search(r"/v?(\d+)[-.][^/]*$", location)
    return Version(metadata, int(number[1]) if number else 0)
