//! A front end that reconnects to a restarted server. It never got the position of a packed ring
//! from the earlier server, so it sends the initial one again.

use virtq::wire::RingFormat::Packed;

use super::raw_front_end::*;
use super::{ServerProcess, create_scratch};

const INITIAL_BASE: u32 = 0x8000_8000;

#[test]
fn a_packed_ring_resumes_at_every_position() {
    let scratch = create_scratch();
    let mut server = ServerProcess::blk(&scratch, "");
    let mut front_end = RawFrontEnd::with_running_ring(&server.socket, Packed);
    // Three descriptors at a time stop at every slot of both laps.
    for sector in 0..17 {
        assert_eq!(front_end.write(sector, 7), 0);
        server.terminate("TERM", 0);
        front_end.offer_write(sector, 8);
        server = ServerProcess::blk(&scratch, "");
        front_end.reconnect(&server.socket);
        front_end.start(INITIAL_BASE);
        assert_eq!(front_end.wait_for_status(), 0);
        server.terminate("TERM", 0);
        server = ServerProcess::blk(&scratch, "");
        front_end.reconnect(&server.socket);
        front_end.start(INITIAL_BASE);
        // The earlier server may have died between a completion and its interrupt.
        wait_for_signal(&front_end.call);
        assert_eq!(front_end.write(sector, 9), 0);
    }
    assert_eq!(front_end.stop(), front_end.base());
}

/// A server that is killed while it polls leaves notifications disabled, and no position with them.
#[test]
fn a_position_that_the_ring_does_not_determine_is_attributed_to_the_restart() {
    let scratch = create_scratch();
    let server = ServerProcess::blk(&scratch, "");
    let mut front_end = RawFrontEnd::with_running_ring(&server.socket, Packed);
    assert_eq!(front_end.write(0, 7), 0);
    drop(server);
    front_end.write_memory(DEVICE, &[0, 0, 1, 0]);
    let server = ServerProcess::blk(&scratch, "");
    front_end.reconnect(&server.socket);
    front_end.start(INITIAL_BASE);
    wait_for_signal(&front_end.error);
    server.wait_for_report("restarted");
    front_end.stop();
    front_end.restart();
    assert_eq!(front_end.write(0, 7), 0);
    server.terminate("TERM", 0);
}
