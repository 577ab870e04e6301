import java.io.IOException;
import java.io.InputStream;
import java.nio.ByteBuffer;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CountDownLatch;
import java.util.stream.IntStream;
import tvmdeploy.runner.GenerateOptions;
import tvmdeploy.runner.Generator;
import tvmdeploy.runner.Generator.Ending;
import tvmdeploy.runner.RunnerException.Kind;
import tvmdeploy.runner.Session;

/** The logits of these packages follow from a hash of the source and the history. */
public class Generating extends Support {
  /** Evaluating it ends only with a cancel. */
  private static final int ENDLESS = 69;

  private static Generator generatorOf(String name) throws IOException {
    try (Session session = Session.fromBuffer(ByteBuffer.wrap(read(name)))) {
      return session.newGenerator();
    }
  }

  private static int[] continueFirst(Generator generator, GenerateOptions options, Ending ending) {
    generator.rewind(1);
    IntStream.Builder tokens = IntStream.builder();
    same(generator.generate(options, token -> tokens.add(token) != null), ending);
    return tokens.build().toArray();
  }

  public static void tokensAndFiles() throws IOException {
    Generator generator = generatorOf("language.tar");
    same(List.of(generator.getContext(), generator.getVocabulary()), List.of(100, 70));
    same(generator.getFiles(), List.of("tokenizer.json"));
    same(new String(generator.openFile("tokenizer.json").readAllBytes()), "{\"model\": \"none\"}");
    refused("no file 'a'", () -> generator.openFile("a"));
    refused(Kind.BAD_INPUT, "outside the vocabulary", () -> generator.append(70));
    refused("topP is 0.0", () -> new GenerateOptions().topP(0));

    generator.append(1);
    float[] logits = generator.logits();
    int[] greedy = continueFirst(generator, new GenerateOptions(), Ending.CONTEXT_FULL);
    same(Arrays.copyOfRange(generator.getHistory(), 1, 100), greedy);
    for (float logit : logits) check(logit <= logits[greedy[0]], logit);
    GenerateOptions stopping = new GenerateOptions().stopTokens(greedy[0]);
    same(continueFirst(generator, stopping, Ending.STOP_TOKEN), new int[] {greedy[0]});
    GenerateOptions options = new GenerateOptions().maxTokens(9).temperature(2).topK(30).topP(0.9);
    generator.seed(4);
    int[] sampled = continueFirst(generator, options, Ending.MAX_TOKENS);
    check(!Arrays.equals(sampled, Arrays.copyOf(greedy, 9)), "it is greedy");
    generator.seed(4);
    same(continueFirst(generator, options, Ending.MAX_TOKENS), sampled);
    options.maxTokens(2).allowedTokens(7);
    same(continueFirst(generator, options, Ending.MAX_TOKENS), new int[] {7, 7});

    for (String name : List.of("audio.tar", "tokens.tar")) {
      try (Generator other = generatorOf(name)) {
        if (other.getSourceKind() == Generator.SourceKind.AUDIO) {
          other.encodeAudio(floats(4, 5, 6, 7));
        } else {
          other.encodeTokens(4, 5, 6, 7);
        }
        generator.reset();
        generator.append(4, 5, 6, 7, 3);
        same(other.score(1, 2), generator.score(1, 2));
      }
    }

    InputStream file = generator.openFile("tokenizer.json");
    generator.close();
    refused(IllegalStateException.class, "is closed", file::read);
    generator.cancel();
    try (Session session = open("net.tar")) {
      refused(Kind.BAD_INPUT, "does not generate", session::newGenerator);
    }
  }

  public static void cancelsAndListeners() throws Exception {
    Generator generator = generatorOf("language.tar");
    generator.append(1);
    CompletableFuture.runAsync(generator::cancel);
    refused(Kind.INTERRUPTED, "cancelled", () -> generator.append(2, ENDLESS));
    generator.cancel();
    same(generator.generate(token -> true), Ending.CANCELLED);
    generator.cancel();
    generator.withdrawCancel();
    same(generator.generate(token -> false), Ending.CANCELLED);
    same(generator.getHistory().length, 2);

    Generator.Listener closing =
        token -> {
          refused(Kind.USAGE, "may not change", generator::reset);
          generator.close();
          return true;
        };
    refused(IllegalStateException.class, "may not change", () -> generator.generate(closing));
    same(generator.getHistory().length, 3);

    CountDownLatch started = new CountDownLatch(1);
    CompletableFuture<Void> ended =
        CompletableFuture.runAsync(
            () -> {
              synchronized (generator) {
                started.countDown();
                refused(Kind.INTERRUPTED, "cancelled", () -> generator.append(ENDLESS));
              }
            });
    started.await();
    generator.close();
    ended.get();
  }
}
