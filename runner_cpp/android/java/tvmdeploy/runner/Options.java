package tvmdeploy.runner;

import android.content.Context;
import java.io.File;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.Objects;

/** How to open a session. Each method returns this object. Later changes affect no open session. */
public final class Options {
  int threads;
  String method;
  String variant;
  byte[] key;
  boolean verifyWeights = true;
  long memoryLimit;
  /** Null for the CPU. */
  File programCacheFolder;
  String openClLibrary;
  String openClDevice;
  /** The output that feeds each input. */
  final Map<String, String> states = new LinkedHashMap<>();

  /** From 1 to 64, counting the caller. The default, 0, leaves out only the little cores. */
  public Options threads(int count) {
    threads = count;
    return this;
  }

  /** The entry point to run. By default it is the package's first. */
  public Options method(String name) {
    method = name;
    return this;
  }

  /** Runs this variant of the method or fails. By default the first that fits is taken. */
  public Options variant(String name) {
    variant = name;
    return this;
  }

  /**
   * Runs the package's OpenCL plan, or its CPU plan if OpenCL fails. Compiled programs are kept in
   * the app's code cache folder, which Android empties when the app or the system is updated.
   */
  public Options gpu(Context context) {
    return gpuWithCache(new File(context.getCodeCacheDir(), "tvmdeploy"));
  }

  /** As gpu, with the programs in this folder. They are native code, so it must be private. */
  public Options gpuWithCache(File folder) {
    programCacheFolder = Objects.requireNonNull(folder, "folder");
    return this;
  }

  /** The driver's name or path. By default the usual places are searched. */
  public Options openClLibrary(String path) {
    openClLibrary = path;
    return this;
  }

  /** A device's position, or a part of its name. By default a GPU is preferred. */
  public Options openClDevice(String device) {
    openClDevice = device;
    return this;
  }

  /** The 32 bytes that open a sealed package. They are copied. */
  public Options key(byte[] bytes) {
    if (bytes.length != Native.KEY_SIZE) {
      throw new IllegalArgumentException(
          "The key has " + bytes.length + " bytes. Give " + Native.KEY_SIZE
              + ", or pass a key file's text as a String.");
    }
    key = bytes.clone();
    return this;
  }

  /** The text of a key file: 64 hex digits. */
  public Options key(String text) {
    String digits = text.replaceFirst("^\\uFEFF", "").trim();
    if (!digits.matches("[0-9a-fA-F]{64}")) {
      throw new IllegalArgumentException("The key is not 64 hex digits. Give a key file's text.");
    }
    key = new byte[Native.KEY_SIZE];
    for (int i = 0; i < key.length; i++) {
      key[i] = (byte) Integer.parseInt(digits.substring(2 * i, 2 * i + 2), 16);
    }
    return this;
  }

  /** Opening checks the weights' CRC-32. False skips that, so damaged weights run. */
  public Options verifyWeights(boolean verify) {
    verifyWeights = verify;
    return this;
  }

  /**
   * The bytes that tensors of open size may take. A run that would need more fails. The default, 0,
   * is half of the device's memory.
   */
  public Options memoryLimit(long bytes) {
    if (bytes < 0) throw new IllegalArgumentException("The memory limit is negative. Give bytes.");
    memoryLimit = bytes;
    return this;
  }

  /** Each run's output becomes the next run's input, with no copy. The state starts as zeros. */
  public Options state(String output, String input) {
    if (states.containsKey(input)) {
      throw new IllegalArgumentException(
          "The input '" + input + "' is fed by '" + states.get(input) + "' already. Name another.");
    }
    states.put(input, output);
    return this;
  }
}
