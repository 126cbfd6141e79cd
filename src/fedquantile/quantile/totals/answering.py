"""A site's answer to a request: whether it trusts the roster, and the seal on its numbers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from fedquantile.arrays import Floats
from fedquantile.disclosure import codec
from fedquantile.disclosure.log import Entry
from fedquantile.disclosure.messages.totals import (
    Answer,
    Member,
    Request,
    SealedCounts,
)
from fedquantile.disclosure.noise import home
from fedquantile.disclosure.site import Site
from fedquantile.errors import InputError, PolicyError, SummaryError, quoted
from fedquantile.quantile.totals.contribution import Contribution, counts_label
from fedquantile.study.names import column_key
from fedquantile.study.study import Study


def order_of(study: Study | None) -> str:
    """The sums are laid out in the study's order, which its fingerprint ignores."""
    if study is None:
        return ""
    columns = [(column_key(column.name), column.levels) for column in study.columns]
    models = [(model.name, [*map(column_key, model.formula.columns)]) for model in study.plan]
    return codec.checksum([columns, study.classes, models])[:16]


class SealedAnswer(NamedTuple):
    """An answer's file, and what the log is to note of it."""

    content: bytes
    facts: dict[str, Any]


def sealed_answer(
    site: Site, request: Request, code: str | None, *, must_confirm: bool = True
) -> SealedAnswer:
    """`code` is the roster's, as the site has it by another channel.

    Without it, and unless the site `must_confirm`, it trusts no other site to add noise.
    """
    from fedquantile.disclosure import seal

    study, question, member, keys = site.data.study, request.question, site.member, site.keys
    assert study is not None
    if request.study != study.fingerprint:
        raise SummaryError(
            "The request is for another study, or another version of it. Use the study file that "
            "the coordinator has."
        )
    label, listed = codec.checksum(codec.to_body(request)), seal.signing_keys(request.roster)
    answer = Answer(
        study=request.study,
        member=member,
        roster=seal.roster_code(listed),
        request=label,
        question=question,
    )
    if not request.roster:
        return SealedAnswer(codec.encode(keys.signed(answer)), {})
    if question.order != order_of(study):
        raise SummaryError(
            "The coordinator's study file lists the columns, levels or models in another order. "
            "Use that very file."
        )
    _require_own_entry(member, request.roster)
    if forged := [one.site for one in request.roster if not seal.is_signed(one, one)]:
        raise SummaryError(
            f"In the request, the entry of site {quoted(forged)} was changed. Ask for it as "
            "combine wrote it."
        )
    earlier = site.log.earlier()
    known = confirmed_rosters(site, earlier)
    trusting = _confirmed(site, listed, answer.roster, code, known, must_confirm=must_confirm)
    before = earlier
    if (site.name, label) in (answered := [(entry.site, entry.request) for entry in earlier]):
        # A request has one answer, even if its roster was confirmed only after that was given.
        *before, same = earlier[: answered.index((site.name, label)) + 1]
        trusting = listed in confirmed_rosters(site, [*before, same])
    counted = _verified_counts(request) if trusting and request.counts else None
    # Only a newly confirmed roster starts afresh, since a coordinator can vary any other.
    series = answer.roster if trusting else study.fingerprint
    quiet = [entry.counted for entry in before if entry.counted and entry.study == request.study]
    own = Contribution(
        site,
        request,
        label,
        counted,
        uncounted=[entry.uncounted for entry in before if entry.uncounted],
        counted=sum(not trusting or one in (series, study.fingerprint) for one in quiet),
        trusting=trusting,
    )
    table, token = np.zeros(0), ""
    if question.grids is not None:
        # Two rosters' exact totals would differ by a site, and so would a total and an exact
        # summary.
        token = codec.checksum([counts_label(request), codec.to_body(question)["grids"]])
        first = all(entry.exact in ("", token) for entry in earlier) and bool(site.data.noise.size)
        figures = own.table() if counted is not None and first else None
        table, token = (np.zeros(own.table_size), "") if figures is None else (figures, token)
    numbers = np.append(own.sums(), table)
    answer = replace(
        answer,
        sealed=keys.seal(site.name, numbers, request.roster, label, len(table) * (not token)),
        gives_table=bool(token),
    )
    if question.count:
        counts = keys.seal(site.name, own.counts(), request.roster, f"counts {label}")
        answer = replace(
            answer, counts=keys.signed(SealedCounts(counts_label(request), counts, ""))
        )
    remembered = listed if trusting and listed not in known else {}
    facts = {
        "request": label,
        "exact": "figures" if question.exact else token,
        "roster": remembered,
    }
    if question.queries:
        uncounted = trusting and not request.counts
        facts |= {"uncounted": counts_label(request)} if uncounted else {"counted": series}
    return SealedAnswer(codec.encode(keys.signed(answer)), facts)


def confirmed_rosters(site: Site, entries: Sequence[Entry]) -> list[dict[str, str]]:
    """Those that these entries of its log show the site to have confirmed, in its study."""
    own = site.name, site.data.study and site.data.study.fingerprint
    return [entry.roster for entry in entries if entry.roster and (entry.site, entry.study) == own]


def _require_own_entry(member: Member, roster: Sequence[Member]) -> None:
    listed = next((one for one in roster if one.site == member.site), None)
    if listed is None:
        raise InputError(
            f"The request does not list site {member.site!r}. Its sites are "
            f"{quoted((one.site for one in roster), 20)}."
        )
    if listed.signing_key != member.signing_key:
        raise InputError(
            f"The request lists another key for site {member.site!r} than the one in {home()}: "
            "the key that wrote its summary is lost, or is on another machine. Restore site.key, "
            "or summarize again."
        )
    if listed != member:
        raise InputError(
            f"Site {member.site!r} has other rows, or another policy, than its summary was "
            "written from. Use the same table and policy, or summarize again."
        )


def _confirmed(
    site: Site,
    listed: dict[str, str],
    code: str,
    given: str | None,
    known: Sequence[dict[str, str]],
    *,
    must_confirm: bool,
) -> bool:
    """Whether the site trusts the roster. One of made-up sites could unmask it."""
    if given is not None and given.upper().replace("-", "").replace(" ", "") == code.replace(
        "-", ""
    ):
        return True
    if given is None and listed in known:
        return True
    changed = sorted({name for name, _ in listed.items() ^ known[-1].items()}) if known else []
    how = f" It differs from the one that this site confirmed, in {quoted(changed, 20)}." * bool(
        changed
    )
    if given is not None and must_confirm:
        raise PolicyError(
            f"The request's roster does not have the code {given}.{how} Ask the other sites "
            "which code they have."
        )
    if (must_confirm and (len(listed) > 2 or changed)) or site.data.too_few:
        raise PolicyError(
            f"Site {site.name!r} has not confirmed this roster of {len(listed)} sites.{how} Read "
            "it with fedquantile inspect, compare its code with the other sites by another "
            "channel, and give it as --roster."
        )
    return False


def _verified_counts(request: Request) -> Floats:
    from fedquantile.disclosure import seal

    label, signed = counts_label(request), zip(request.counts, request.roster, strict=True)
    if not all(
        counts.request == label and seal.is_signed(counts, member) for counts, member in signed
    ):
        raise SummaryError(
            "The request's counts are not those that the sites signed. Ask for it as combine "
            "wrote it."
        )
    return seal.opened([counts.sealed for counts in request.counts])
