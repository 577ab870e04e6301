package tvmdeploy.runner;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.Arrays;

/** An input or output of a session. Its elements are dense and row-major. */
public abstract class Tensor {
  final Session session;
  final int index;
  /** The memory that runs use, once it has been bound. Guarded by the session's lock. */
  ByteBuffer bound;

  private final boolean isOutput;
  private final String name;
  private final DataType type;
  private final long[] shape;
  private final long elementCount;
  private final long[][] ranges;

  Tensor(Session session, boolean isOutput, int index) {
    this.session = session;
    this.isOutput = isOutput;
    this.index = index;
    long handle = session.handle();
    name = Native.decode(Native.tensorName(handle, isOutput, index));
    type = DataType.named(Native.decode(Native.tensorType(handle, isOutput, index)));
    shape = Native.tensorShape(handle, isOutput, index);
    elementCount = product(shape);
    ranges = new long[shape.length][];
    for (int axis = 0; axis < shape.length; axis++) {
      ranges[axis] = Native.axisRange(handle, isOutput, index, axis);
      if (ranges[axis][0] != ranges[axis][1]) shape[axis] = -1;
    }
  }

  public final String getName() {
    return name;
  }

  public final DataType getType() {
    return type;
  }

  /** An open extent is -1. Output.getActualShape has it after a run. */
  public final long[] getShape() {
    return shape.clone();
  }

  /** The least that an axis can be. */
  public final long getMinExtent(int axis) {
    return ranges[axis][0];
  }

  /** The most that an axis can be, or -1 if there is no bound. */
  public final long getMaxExtent(int axis) {
    return ranges[axis][1];
  }

  /** With an open axis, the most that it can have, or -1 if there is no bound. */
  public final long getElementCount() {
    return elementCount;
  }

  /** The size of getElementCount elements, or -1. */
  public final long getByteSize() {
    return elementCount < 0 ? -1 : elementCount * type.getByteSize();
  }

  @Override
  public final String toString() {
    return "'" + name + "' (" + type + " " + Arrays.toString(shape) + ")";
  }

  final boolean hasVariableSize() {
    return product(shape) < 0;
  }

  /**
   * A new view of the bound memory. That belongs to the garbage collector, not to the runner, so a
   * view that outlives the session is harmless.
   */
  final ByteBuffer bindOnce() {
    if (hasVariableSize()) {
      throw new IllegalStateException(
          "The size of " + this + (isOutput ? " depends on the data" : " is open")
              + ", so it cannot be bound. Use " + (isOutput ? "copyTo." : "set."));
    }
    synchronized (session) {
      long handle = session.handle();
      if (bound == null) {
        ByteBuffer padded = ByteBuffer.allocateDirect(javaLength(getByteSize() + Native.ALIGNMENT));
        // Kept before the runner has its address, in case making the slice fails.
        session.keep(padded);
        int start = Native.bind(handle, isOutput, index, padded);
        padded.position(start).limit(start + (int) getByteSize());
        bound = padded.slice();
      }
      return (isOutput ? bound.asReadOnlyBuffer() : bound.duplicate())
          .order(ByteOrder.nativeOrder());
    }
  }

  final int javaLength(long length) {
    if (length > Integer.MAX_VALUE) {
      throw new IllegalStateException(
          this + " is too large for one Java buffer or array. Use the C API.");
    }
    return (int) length;
  }

  /** Says how much of `data` the tensor needs, in the units that the caller counts in. */
  final IllegalArgumentException wrongSize(Object data, Memory memory, long neededBytes) {
    boolean isArray = data.getClass().isArray();
    return new IllegalArgumentException(
        this + " needs " + neededBytes / memory.unit
            + (data instanceof ByteBuffer ? " bytes" : " elements") + ", but the "
            + (isArray ? "array" : "buffer") + " has " + memory.size / memory.unit
            + (isArray ? "." : " from its position to its limit. If it was just used, rewind it."));
  }

  /** -1 if an extent is. */
  static long product(long[] extents) {
    long product = 1;
    for (long extent : extents) {
      // Bounds too large to multiply are as good as none.
      if (extent < 0 || (extent > 0 && product > Long.MAX_VALUE / 8 / extent)) return -1;
      product *= extent;
    }
    return product;
  }
}
