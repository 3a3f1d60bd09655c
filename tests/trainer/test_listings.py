from collections import Counter

from lightning_shards import ShardedDataModule
from tests.ranks import Trains, make_trainer, on_ranks, write_records
from tests.storage.http_server import HttpServer


def test_a_warm_start_asks_about_each_url_once_for_all_ranks(tmp_path):
    names = [write_records(tmp_path / f"{number}.jsonl", 10, 10 * number).name for number in range(6)]
    with HttpServer(tmp_path) as server:
        data = ShardedDataModule([f"{server.url}/{name}" for name in names], batch_size=4)

        def rank():
            make_trainer(limit_train_batches=0).fit(Trains(), data)

        on_ranks(2, rank)
        server.requests.clear()
        on_ranks(2, rank)
        assert Counter(request.target for request in server.requests) == {f"/{name}": 1 for name in names}
