from outboard.pytorch.v1 import modes_pb2
from outboard.v1 import handle_pb2, tensor_pb2
from tests.languages.messages import CREATE, SMALL
from tests.languages.puppet import fails


def make(puppet):
    return puppet.hold("own", puppet.call(CREATE).tensor.handle)


def test_the_last_reference_releases_the_handle(leased):
    held = make(leased)
    assert leased.do("retain", held) == ["2"]
    assert leased.do("release", held) == ["1"]
    assert leased.tensor("read", held) == SMALL
    for command in ("release", "release", "retain"):
        assert leased.do(command, held) == ["0"]
    assert leased.live_handles == 0
    with fails("HANDLE_RELEASED"):
        leased.do("read", held)


def test_scopes_nest_and_spare_what_is_kept_or_retained(leased):
    outside = make(leased)
    with leased.scope():
        make(leased)
        with leased.scope():
            kept, retained, early = make(leased), make(leased), make(leased)
            leased.hold("upload", SMALL)
            leased.do("keep", kept)
            leased.do("keep", outside)  # Not a member, so it joins no scope.
            leased.do("retain", retained)
            leased.do("release", early)
        assert leased.live_handles == 4
        assert leased.tensor("read", kept) == SMALL
        escaped = make(leased)
        leased.do("keep", escaped)
    assert leased.live_handles == 3
    for held in (outside, retained, escaped):
        assert leased.tensor("read", held) == SMALL
        assert leased.do("release", held) == ["0"]
    assert leased.live_handles == 0


def test_a_scope_restores_stashed_modes_in_their_order(torch):
    kinds = [modes_pb2.MODE_KIND_TRACE, modes_pb2.MODE_KIND_FLOPS, modes_pb2.MODE_KIND_NAN]
    for kind in kinds:
        torch.call(modes_pb2.PushModeRequest(kind=kind))
    with torch.scope():
        for _ in kinds:
            torch.do("own", torch.call(modes_pb2.StashModesRequest()).guard)
        assert not torch.call(modes_pb2.ListModesRequest()).modes
    assert [mode.kind for mode in torch.call(modes_pb2.ListModesRequest()).modes] == kinds


def test_deallocating_ends_views_whatever_the_count(leased):
    held = make(leased)
    view = leased.call(tensor_pb2.ViewTensorRequest(tensor={"id": held})).tensor.handle
    leased.do("retain", held)
    leased.do("deallocate", held)
    assert leased.do("retain", held) == ["0"]
    with fails("HANDLE_RELEASED"):
        leased.do("read", leased.hold("own", view))


def test_a_foreign_or_absent_handle_does_not_hold_up_the_others(leased):
    with leased.scope():
        make(leased)
        leased.do("own", handle_pb2.Handle(id=2**60))
        leased.do("own", handle_pb2.Handle())
        make(leased)
    assert leased.live_handles == 0


def test_a_release_that_cannot_be_sent_goes_before_the_next_call(puppet, relay):
    held = make(puppet)
    relay.down = True
    assert puppet.do("release", held) == ["0"]
    relay.down = False
    assert puppet.live_handles == 0
