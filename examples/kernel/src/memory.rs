//! The memory that drivers use.

use core::ptr::NonNull;

use virtq::dma::{AnyPlatform, Bounce, Carveout, Region};
use virtq::{DeviceAddress, Error, Pool};

const SIZE: usize = 4 << 20;

static POOL: Pool<SIZE> = Pool::new();

/// The only memory that a device with restricted access is told about. A confidential guest would
/// share these pages with its host, and no others.
static mut WINDOW: [u8; SIZE] = [0; SIZE];

/// The platform of an ordinary guest, whose devices use buffers in place.
pub fn create_direct_platform() -> Result<AnyPlatform, Error> {
    // SAFETY: this kernel's addresses are physical ones, and QEMU's emulated devices are cache-coherent.
    AnyPlatform::new(unsafe { POOL.identity_mapped() })
}

/// The platform of a guest that distrusts its host: buffers are copied through `WINDOW`.
pub fn create_bounce_platform() -> Result<AnyPlatform, Error> {
    static CARVEOUT: spin::Once<Carveout> = spin::Once::new();
    let carveout = CARVEOUT.try_call_once(|| {
        let pointer = NonNull::new(&raw mut WINDOW).unwrap().cast();
        let address = DeviceAddress::new(pointer.addr().get() as u64);
        // SAFETY: only this carveout uses the window, whose address is a physical one.
        unsafe { Carveout::new(create_direct_platform()?, Region { pointer, address }, SIZE) }
    })?;
    AnyPlatform::new(Bounce(carveout.clone()))
}
