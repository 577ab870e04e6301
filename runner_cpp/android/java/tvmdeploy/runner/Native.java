package tvmdeploy.runner;

import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;

/**
 * The functions of libtvm_runner_jni.so. They trust their arguments, and fail with a
 * RunnerException. Text is UTF-8. An owner, isDirect, offset and size are those of a Memory.
 */
final class Native {
  static final int ALIGNMENT = 64;
  static final int KEY_SIZE = 32;

  private Native() {}

  /** Not in a static initializer, whose failure would turn into a NoClassDefFoundError. */
  static void load() {
    try {
      System.loadLibrary("tvm_runner_jni");
    } catch (UnsatisfiedLinkError error) {
      throw new RunnerException(
          RunnerException.Kind.DEVICE,
          "Cannot load libtvm_runner_jni.so: " + error.getMessage() + ". It needs a 64-bit process,"
              + " and arm64-v8a or x86_64 among the app's ABIs.",
          error);
    }
  }

  /** Refuses what would reach C as another string. Null stays null. */
  static byte[] encode(String text) {
    if (text == null) return null;
    if (text.indexOf('\0') >= 0 || !StandardCharsets.UTF_8.newEncoder().canEncode(text)) {
      throw new IllegalArgumentException(
          "'" + text + "' holds a zero character or half of a surrogate pair. Remove it.");
    }
    return text.getBytes(StandardCharsets.UTF_8);
  }

  static String decode(byte[] text) {
    return text == null ? null : new String(text, StandardCharsets.UTF_8);
  }

  static native long createEnvironment(int threads);

  static native void releaseEnvironment(long environment);

  /** A handle that has yet to be opened, and must be released even if that fails. */
  static native long create(
      long environment,
      boolean useOpenCl,
      boolean verifyWeights,
      long memoryLimit,
      byte[] programCache,
      byte[] openClLibrary,
      byte[] openClDevice,
      byte[] method,
      byte[] variant);

  /** An open handle on the package of another. */
  static native long share(long handle, byte[] method, byte[] variant);

  static native void openPath(long handle, byte[] key, byte[] path);

  /** A size of 0 means the rest of the file. */
  static native void openDescriptor(long handle, byte[] key, int fd, long offset, long size);

  /** The direct buffer has to outlive the handle. */
  static native void openBorrowed(long handle, byte[] key, Object buffer, long offset, long size);

  static native void openCopy(
      long handle, byte[] key, Object owner, boolean isDirect, long offset, long size);

  static native void release(long handle);

  /** The lines that were logged since the last call, or null. */
  static native byte[] takeWarnings(long handle);

  static native int threads(long handle);

  static native byte[] method(long handle);

  static native byte[] variant(long handle);

  /** Null past the last one. */
  static native byte[] methodAt(long handle, int index);

  /** Null on the CPU. */
  static native byte[] openClDevice(long handle);

  static native byte[] fallbackReason(long handle);

  static native int tensorCount(long handle, boolean isOutput);

  static native byte[] tensorName(long handle, boolean isOutput, int index);

  static native byte[] tensorType(long handle, boolean isOutput, int index);

  /** With the bound, or -1 if there is none, in place of an open extent. */
  static native long[] tensorShape(long handle, boolean isOutput, int index);

  /** The least and the most that an axis can be. The latter is -1 if there is no bound. */
  static native long[] axisRange(long handle, boolean isOutput, int index, int axis);

  /** With a null shape, that of an open input follows from the size. */
  static native void setInput(
      long handle, int index, long[] shape, Object owner, boolean isDirect, long offset, long size);

  static native void run(long handle);

  /** Needs no turn at the session, only that it is not released meanwhile. */
  static native void interrupt(long handle);

  static native void seed(long handle, long seed);

  static native long[] outputShape(long handle, int index);

  /** Returns the number of bytes written. */
  static native long getOutput(
      long handle, int index, Object owner, boolean isDirect, long offset, long capacity);

  /**
   * Binds the tensor to the first aligned address of a direct buffer, and returns its offset. The
   * buffer is ALIGNMENT bytes larger than the tensor, and has to outlive the handle.
   */
  static native int bind(long handle, boolean isOutput, int index, ByteBuffer buffer);

  static native void copyToBuffer(
      ByteBuffer buffer, Object owner, boolean isDirect, long offset, long size);

  static native void bindState(long handle, int output, int input);

  static native void resetState(long handle);

  /** A generator's handle, on the package of a session's. The functions below take one. */
  static native long createGenerator(long handle);

  /** The context, the vocabulary, the TVMR_SOURCE and the longest source. */
  static native long[] generatorSizes(long handle);

  static native int[] stopTokens(long handle);

  /** Null past the last one. */
  static native byte[] fileNameAt(long handle, int index);

  /** Returns the number of bytes copied, which is 0 at the file's end. */
  static native int readFile(long handle, byte[] name, long from, byte[] to, int offset, int size);

  static native void encodeTokens(long handle, int[] tokens);

  static native void encodeAudio(long handle, float[] samples);

  static native void append(long handle, int[] tokens);

  static native float[] score(long handle, int[] tokens);

  /** Returns a TVMR_END. A negative number or a null array stands for the default. */
  static native int generate(
      long handle,
      int maxTokens,
      double temperature,
      int topK,
      double topP,
      int[] stopTokens,
      int[] allowedTokens,
      Generator.Listener listener);

  static native float[] logits(long handle);

  static native int[] history(long handle);

  static native void rewind(long handle, int length);

  static native void reset(long handle);

  static native void seedGenerator(long handle, long seed);

  /** Needs no turn at the generator, only that it is not released meanwhile. */
  static native void setCancelled(long handle, boolean isCancelled);
}
