//! The socket and the image.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::os::unix::net::UnixListener;

use virtq::wire::RingFormat::Split;

use super::raw_front_end::RawFrontEnd;
use super::{SECTOR_COUNT, ServerProcess, create_scratch};

#[test]
fn the_socket_is_private_and_removed_on_either_signal() {
    let scratch = create_scratch();
    for signal in ["INT", "TERM"] {
        let server = ServerProcess::blk(&scratch, "");
        assert_eq!(fs::metadata(&server.socket).unwrap().permissions().mode() & 0o777, 0o600);
        let mut front_end = RawFrontEnd::with_running_ring(&server.socket, Split);
        assert_eq!(front_end.write(0, 7), 0);
        assert!(server.terminate(signal, 0).contains("requests served: 1"));
        assert_eq!(scratch.list_files(), ["image", "socket.log"]);
    }
}

#[test]
fn only_a_stale_socket_is_replaced() {
    let scratch = create_scratch();
    let live = UnixListener::bind(scratch.path("socket")).unwrap();
    scratch.assert_refuses("serve net --socket socket", "another program is listening");
    live.set_nonblocking(true).unwrap();
    assert_eq!(live.accept().unwrap_err().kind(), ErrorKind::WouldBlock);

    drop(ServerProcess::start(&scratch, "stale", "net"));
    symlink("stale", scratch.path("link")).unwrap();
    for name in ["image", "link", "."] {
        scratch.assert_refuses(&format!("serve net --socket {name}"), "is not a socket");
    }
    scratch.assert_refuses("serve net --socket missing/socket", "No such file");
    scratch.assert_refuses(&format!("serve net --socket {}", "s".repeat(108)), "can have 107");

    // Nor does it remove a file that has replaced its socket.
    let server = ServerProcess::start(&scratch, "stale", "entropy");
    fs::rename(scratch.path("image"), &server.socket).unwrap();
    server.terminate("TERM", 0);
    assert!(scratch.path("stale").is_file());
}

#[test]
fn readers_share_an_image_and_a_writer_does_not() {
    let scratch = create_scratch();
    let writer = ServerProcess::blk(&scratch, "");
    scratch.assert_refuses("serve blk image --socket other", "is using it");
    scratch.assert_refuses("serve blk image --socket other --read-only", "is using it");
    assert!(File::open(scratch.path("image")).unwrap().try_lock_shared().is_err());
    drop(writer);

    let _readers =
        ["a", "b"].map(|name| ServerProcess::start(&scratch, name, "blk image --read-only"));
    scratch.assert_refuses("serve blk image --socket other", "is using it");
}

#[test]
fn a_read_only_image_is_not_modified() {
    let scratch = create_scratch();
    let server = ServerProcess::blk(&scratch, "--read-only");
    assert_eq!(RawFrontEnd::with_running_ring(&server.socket, Split).write(0, 7), 1);
    assert!(fs::read(scratch.path("image")).unwrap().iter().all(|&byte| byte == 0));
}

#[test]
fn invalid_arguments_are_refused() {
    let scratch = create_scratch();
    fs::write(scratch.path("qcow2"), b"QFI\xfb\0\0\0\x03").unwrap();
    scratch.assert_refuses("serve blk qcow2 --socket socket", "qcow2 image");
    scratch.assert_refuses("serve blk missing --socket socket", "No such file");
    scratch.assert_refuses("serve blk image --socket image", "is not a socket");
    // It acts through a register, which the back end does not have.
    scratch.assert_refuses(
        "serve blk image --socket socket --personality slow-reset",
        "possible values",
    );
}

#[test]
fn a_disk_whose_guest_wrote_a_signature_is_served_with_raw() {
    let scratch = create_scratch();
    let image = File::options().write(true).open(scratch.path("image")).unwrap();
    image.write_all_at(b"QFI\xfb", 0).unwrap();
    scratch.assert_refuses("serve blk image --socket socket", "--raw");
    let server = ServerProcess::blk(&scratch, "--raw");
    assert_eq!(RawFrontEnd::with_running_ring(&server.socket, Split).write(1, 7), 0);
}

#[test]
fn a_write_does_not_extend_a_truncated_image() {
    let scratch = create_scratch();
    let server = ServerProcess::blk(&scratch, "");
    File::options().write(true).open(scratch.path("image")).unwrap().set_len(512).unwrap();
    let mut front_end = RawFrontEnd::with_running_ring(&server.socket, Split);
    assert_eq!([SECTOR_COUNT - 1, 0].map(|sector| front_end.write(sector, 7)), [1, 0]);
    assert_eq!(fs::read(scratch.path("image")).unwrap(), [7; 512]);
    server.wait_for_report("the image has shrunk");
}
