package tvmdeploy.runner;

/** How to generate. What is not set is as the package says. Each method returns this object. */
public final class GenerateOptions {
  int maxTokens = -1;
  double temperature = -1;
  int topK = -1;
  double topP = -1;
  int[] stopTokens;
  int[] allowedTokens;

  /** Without it, only a stop token or a full context ends the generation. */
  public GenerateOptions maxTokens(int count) {
    require(count > 0, "maxTokens", count, "1 or more");
    maxTokens = count;
    return this;
  }

  /** 0 is greedy. */
  public GenerateOptions temperature(double value) {
    require(value >= 0 && !Double.isInfinite(value), "temperature", value, "0 or more");
    temperature = value;
    return this;
  }

  /** Keeps this many of the likeliest tokens. 0 is no limit. */
  public GenerateOptions topK(int count) {
    require(count >= 0, "topK", count, "0 or more");
    topK = count;
    return this;
  }

  /** Of those, keeps the fewest whose probabilities reach this sum. */
  public GenerateOptions topP(double sum) {
    require(sum > 0 && sum <= 1, "topP", sum, "more than 0, up to 1");
    topP = sum;
    return this;
  }

  /** With none, the generation goes on past the package's. */
  public GenerateOptions stopTokens(int... tokens) {
    stopTokens = tokens.clone();
    return this;
  }

  /** Only these are chosen, even if the package suppresses them. */
  public GenerateOptions allowedTokens(int... tokens) {
    require(tokens.length > 0, "allowedTokens", "empty", "a token or more");
    allowedTokens = tokens.clone();
    return this;
  }

  private static void require(boolean holds, String name, Object value, String range) {
    if (!holds) throw new IllegalArgumentException(name + " is " + value + ". Give " + range + ".");
  }
}
