package tvmdeploy.runner;

import java.nio.Buffer;
import java.nio.ByteBuffer;
import java.util.Arrays;

/**
 * An input of a session, which keeps its value between runs. Each set copies exactly the tensor's
 * elements, from an array of its own type or from a buffer. Nothing is converted.
 */
public final class Input extends Tensor {
  /** From resize, or null. Guarded by the session's lock. */
  private long[] nextShape;

  Input(Session session, int index) {
    super(session, false, index);
  }

  /**
   * Gives the shape of the values that are set from now on. An input with one open axis can do
   * without: the number of its values then decides.
   */
  public Input resize(long... shape) {
    long[] own = getShape();
    long[] given = shape.clone();
    boolean fits = given.length == own.length;
    for (int axis = 0; fits && axis < own.length; axis++) {
      long most = getMaxExtent(axis);
      if (given[axis] < getMinExtent(axis) || (most >= 0 && given[axis] > most)) {
        throw new IllegalArgumentException(
            "Axis " + axis + " of " + this + " cannot be " + given[axis] + ". Keep it within "
                + getMinExtent(axis) + ".." + (most < 0 ? "" : most) + ".");
      }
    }
    if (!fits || product(given) < 0) {
      throw new IllegalArgumentException(
          this + " cannot have the shape " + Arrays.toString(given) + ". Give each of its axes.");
    }
    synchronized (session) {
      nextShape = given;
    }
    return this;
  }

  /** Copies from the buffer's position to its limit, and moves neither. */
  public void set(Buffer values) {
    write(check(values));
  }

  public void set(float[] values) {
    write(check(values));
  }

  public void set(double[] values) {
    write(check(values));
  }

  public void set(byte[] values) {
    write(check(values));
  }

  public void set(short[] values) {
    write(check(values));
  }

  public void set(int[] values) {
    write(check(values));
  }

  public void set(long[] values) {
    write(check(values));
  }

  public void set(boolean[] values) {
    write(check(values));
  }

  /**
   * Returns a direct buffer that every later run reads without a copy. It starts as zeros, in the
   * native byte order. Do not write to it during a run. The input must have no open axis.
   */
  public ByteBuffer bind() {
    return bindOnce();
  }

  Memory check(Object values) {
    Memory memory = Memory.source(this, values);
    synchronized (session) {
      long count = product(nextShape != null ? nextShape : getShape());
      long bytes = count * getType().getByteSize();
      if (count >= 0 && memory.size != bytes) throw wrongSize(values, memory, bytes);
    }
    return memory;
  }

  void write(Memory values) {
    synchronized (session) {
      long handle = session.handle();
      if (bound == null) {
        Native.setInput(
            handle, index, nextShape, values.owner, values.isDirect, values.offset, values.size);
      } else {
        // setInput would end the binding, and runs would then ignore the caller's buffer.
        Native.copyToBuffer(bound, values.owner, values.isDirect, values.offset, values.size);
      }
    }
  }
}
