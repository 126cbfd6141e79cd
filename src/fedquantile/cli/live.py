"""The commands that run a study over a network: `setup`, `site` and `coordinate`."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from fedquantile.cli import options as o
from fedquantile.cli.options import check_folder, check_outputs
from fedquantile.document import Grid, Heading
from fedquantile.errors import InputError

if TYPE_CHECKING:
    from fedquantile.flower.coordinator import Coordinator

app = Typer(
    help="Run a study over a network, on Flower. Needs the 'flower' extra.",
    rich_markup_mode=None,
)

_PORT = 9443
_WEEK = 7 * 24 * 3600

Keys = Annotated[Path, Option(metavar="FOLDER", help="The folder that `live setup` made.")]


@app.command()
def setup(
    folder: Annotated[Path, Argument(help="A new folder for the keys.")],
    host: Annotated[
        str | None,
        Option(help="Coordinator: the name or address that sites dial [default: 127.0.0.1]."),
    ] = None,
    port: Annotated[
        int | None, Option(help=f"Coordinator: the port they dial [default: {_PORT}].")
    ] = None,
    listen: Annotated[
        str | None,
        Option(help="Coordinator: the interface, 0.0.0.0 for all [default: 127.0.0.1]."),
    ] = None,
    site: Annotated[str | None, Option(help="Site: its name.")] = None,
    invitation: Annotated[
        Path | None, Option(help="Site: the coordinator's invitation.json.")
    ] = None,
) -> None:
    """Make keys, certificates and configuration: the coordinator's, or with --site a site's."""
    from fedquantile.cli.terminal import complain, say
    from fedquantile.flower.environment import LOOPBACK, require_flower

    require_flower()
    from fedquantile.flower import keys

    if site is None and invitation is None:
        port = _PORT if port is None else port
        hub = keys.set_up_coordinator(
            folder, host=host or LOOPBACK, port=port, listen=listen or LOOPBACK
        )
        say(f"Send {folder / keys.INVITATION} to every site. It holds no secret.")
        say(f"Its fingerprint, to confirm by another channel: {hub.invitation.fingerprint}")
        if listen is None and host not in (None, LOOPBACK, "localhost"):
            complain(
                "warning",
                f"The coordinator will listen on {LOOPBACK} only. For other machines to reach it, "
                f"write 0.0.0.0 in {folder / keys.LISTEN}.",
            )
        return
    if site is None or invitation is None or (host, port, listen) != (None, None, None):
        raise InputError("A site gives --site and --invitation, and no --host, --port or --listen.")
    own = keys.set_up_site(folder, site=site, invitation=invitation)
    say(f"The invitation is to {own.invitation.address}, fingerprint {own.invitation.fingerprint}")
    say(f"Send {folder / keys.CARD} to the coordinator. It holds no secret.")
    say(f"Its fingerprint, to confirm by another channel: {own.card.fingerprint}")


@app.command()
@o.with_groups
def site(
    study_file: Annotated[
        Path, Argument(metavar="STUDY", help="The one study that this site approves.")
    ],
    data: o.Data,
    site: o.SiteName,
    keys: Keys,
    output: Annotated[Path, Option("--output", "-o", help="Where to write its predictor.")],
    roster: o.Roster = None,
    policy: o.Policy = "default",
    max_rounds: Annotated[
        int, Option(min=0, help="The most rounds to answer besides the summary; 0 for none.")
    ] = 100,
    wait: Annotated[
        int, Option(min=1, max=_WEEK, help="Seconds to keep trying to reach the coordinator.")
    ] = 3600,
    predictions: o.Predictions = None,
    calibration_share: Annotated[
        float | None, Option(help="Of the rows, as for personalize.")
    ] = None,
    log: o.Log = None,
    seed: o.Seed = 0,
    mapping: o.Mapping = None,
    reading: Any = o.reading,
) -> None:
    """Take part in one study: release a summary, answer rounds, and write this site's predictor."""
    from fedquantile.cli.terminal import say
    from fedquantile.flower import environment

    environment.require_flower()
    from fedquantile.disclosure.policy import as_policy
    from fedquantile.flower.keys import ROSTER_CODE, SITE_FILES, load_site
    from fedquantile.study.study import Study

    own, study, rules = load_site(keys, site), Study.load(study_file), as_policy(policy)
    home = environment.prepare(keys)
    from fedquantile.cli.results import show_predictor
    from fedquantile.conformal.state import rows_path
    from fedquantile.disclosure import log as release_log
    from fedquantile.flower.node import serve
    from fedquantile.flower.site import SiteEndpoint
    from fedquantile.flower.site_work import SiteWork
    from fedquantile.steps.reading import read_rows

    own_files = [keys / name for name in SITE_FILES]
    inputs = [study_file, data, mapping, o.policy_file(policy), *own_files]
    check_outputs([log], inputs)
    check_outputs([output, Path(rows_path(output))], [*inputs, log or release_log.default_path()])
    say(f"Site {own.card.site!r} approves the study with fingerprint {study.fingerprint}.")
    options = o.read_options(reading, mapping)
    work = SiteWork(
        study,
        read_rows(data, study, predictions=predictions, options=options),
        site=site,
        policy=rules,
        output=output,
        seed=seed,
        calibration_share=calibration_share,
        log=log,
    )
    end = SiteEndpoint(own, work, roster=roster, max_rounds=max_rounds, progress=say)
    if work.site.data.too_few and study.plan and roster is None:
        say(
            "This site is too small for a summary, so it answers only a roster whose code it has "
            "confirmed. 'live coordinate' prints the code. Check that the other sites have the "
            f"same, and give it as --roster, or write it in {keys / ROSTER_CODE} while this runs."
        )
    serve(own, home, end.handle, done=lambda: end.ended, wait=wait, progress=say)
    end.require_success()
    show_predictor(work.predictor)
    say(f"The study is complete. {output} is for this site's own use.")


@app.command()
def coordinate(
    study_file: o.StudyFile,
    cards: Annotated[
        list[Path], Argument(metavar="CARD", help="The card.json of each invited site.")
    ],
    keys: Keys,
    output: Annotated[Path, Option("--output", "-o", help="The folder for the results.")],
    method: o.Method = None,
    rounds: Annotated[
        int | None, Option(min=3, help="The most exchanges, the summaries included [default: 8].")
    ] = None,
    quorum: Annotated[
        int | None, Option(help="The fewest sites with which to go on [default: all].")
    ] = None,
    wait: Annotated[
        int, Option(min=0, max=_WEEK, help="Seconds to wait for all sites to connect.")
    ] = 600,
    timeout: Annotated[
        int, Option(min=1, max=_WEEK, help="Seconds to wait for the answers of one round.")
    ] = 600,
    neural: Annotated[
        list[str] | None,
        Option(metavar="SITE", help="Train the neural PFCP for this site. Repeat for others."),
    ] = None,
    neural_rounds: Annotated[
        int | None, Option(min=3, max=1000, help="For each such site [default: 20].")
    ] = None,
    confidence_level: Annotated[float, Option(help="Of the coefficients' intervals.")] = 0.95,
    random_effects: o.RandomEffects = False,
    conditional_independence: o.Independence = False,
    covariance: o.Covariance = None,
) -> None:
    """Run one study with the sites whose cards are given."""
    from fedquantile.cli.terminal import say
    from fedquantile.flower import environment

    environment.require_flower()
    from fedquantile.disclosure import seal
    from fedquantile.disclosure.screen import site_name
    from fedquantile.flower.federation import Session, checked_quorum
    from fedquantile.flower.keys import join_address, load_cards, load_coordinator
    from fedquantile.study.study import Study

    own, study, invited = load_coordinator(keys), Study.load(study_file), load_cards(cards)
    quorum = checked_quorum(quorum, len(invited))
    if rounds and method == "one-shot":
        raise InputError("--rounds needs a --method other than one-shot. Leave out one of them.")
    if neural_rounds and not neural:
        raise InputError("--neural-rounds needs --neural.")
    settings = o.model_settings(random_effects, conditional_independence, covariance)
    settings |= {} if method is None else {"method": method.value}
    settings |= {} if rounds is None else {"rounds": rounds}
    home = environment.prepare(keys)
    from fedquantile.flower.coordinator import RESULTS, Coordinator, Plan
    from fedquantile.flower.hub import Hub

    targets = [site_name(name) for name in neural or ()]
    plan = Plan(study, output, settings, confidence_level, targets, neural_rounds)
    plan.check([card.site for card in invited])
    check_folder(output, RESULTS, [study_file, *cards, covariance])
    say(f"Study {study.fingerprint}, with a quorum of {quorum} of these sites:")
    for card in invited:
        say(f"  {card.fingerprint}  {card.site}")
    # Earlier releases' cards lack that key. The code is then known once the summaries have come.
    if study.plan and all(card.signing_key for card in invited):
        code = seal.roster_code({card.site: card.signing_key for card in invited})
        say(f"The sites check this code with each other, and give it as --roster {code}")
    with closing(Hub(own, home, invited)) as hub, hub.run() as transport:
        say(f"Listening on {join_address(own.listen, own.invitation.port)}.")
        session = Session(
            transport,
            invited,
            own.key,
            study=study.fingerprint,
            quorum=quorum,
            timeout=timeout,
            progress=say,
        )
        coordinator = Coordinator(session, plan)
        coordinator.run(wait)
    _show_result(coordinator, confidence_level)
    say(f"The study is complete. The results are in {output}.")


def _show_result(coordinator: "Coordinator", confidence_level: float) -> None:
    from fedquantile.cli.results import show_model
    from fedquantile.cli.terminal import complain, show

    if coordinator.model is not None:
        show_model(coordinator.model, confidence_level)
    show(Heading("Who took part"))
    rows = []
    for name, stages in coordinator.participation().groupby("site", sort=False):
        rows.append([name, ", ".join(stages["stage"][stages["took_part"]][1:]) or "nothing"])
        for reason in stages["reason"][~stages["took_part"]].unique():
            complain("warning", f"Site {name!r} {reason}.")
    show(Grid(["site", "in"], "nn", rows))
