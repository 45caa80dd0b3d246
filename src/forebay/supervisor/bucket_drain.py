"""`forebay drain` on a spool in a bucket: takes over from each collector that is gone."""

import asyncio
import logging
from collections.abc import Callable

from forebay.bucket.logs import sweep_all
from forebay.bucket.mount import Contested
from forebay.bucket.objects import Objects, bucket_errors
from forebay.bucket.setup import check_conditions
from forebay.bucket.spool import BucketSpool
from forebay.errors import BadSettings, Failure
from forebay.reports import DeliveryReport
from forebay.spool.damage import total_damage
from forebay.supervisor.run import Supervisor, describe_loss
from forebay.supervisor.takeover import Takeovers

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.5


class BucketDrain(Supervisor):
    def run(self, show: Callable[[DeliveryReport], None]) -> None:
        """Never returns."""
        self._run(lambda: self._drain(show))

    async def _drain(self, show: Callable[[DeliveryReport], None]) -> None:
        takeovers = Takeovers(objects := Objects(self.settings.spool_url), lambda: self.settings)
        await takeovers.look()
        if not takeovers.fleet.ledgers:  # it would pass for one that is fully delivered
            raise BadSettings(f"there is no spool at {objects.url}: name it with --spool")
        check_conditions(objects)
        self._take_cache(serving=False)
        tags = {n: s.tag for n, s in takeovers.fleet.ledgers.items() if not s.head.is_finished}
        faults = []
        while tags:
            for name, tag in list(tags.items()):
                seen = takeovers.fleet.ledgers[name]
                if seen.head.is_finished:
                    log.info("%s was finished on %s", name, seen.head.host)
                elif seen.tag != tag and seen.tag == seen.head_tag and seen.state == "owned":
                    log.info("%s is left to a running collector on %s", name, seen.head.host)
                elif not seen.is_abandoned:
                    continue
                else:
                    try:
                        if obstacle := seen.obstacle(self.settings, by_operator=True):
                            raise Failure(obstacle)
                        show(await takeovers.finish(name))
                    except Contested:
                        continue
                    except Failure as failure:
                        faults.append(f"{name} on {seen.head.host} is not finished: {failure}.")
                del tags[name]
            if tags:
                await asyncio.sleep(_LOOK_SECONDS)
                await takeovers.look()
        with bucket_errors(objects.url):
            await asyncio.to_thread(sweep_all, objects)
            lost = total_damage(BucketSpool(self.settings)).lost_events
        if faults:
            faults.append(f"The events are safe in the spool {objects.url}.")
        if lost:
            faults.insert(0, describe_loss(lost, objects.url))
        if faults:
            raise Failure(" ".join(faults))
